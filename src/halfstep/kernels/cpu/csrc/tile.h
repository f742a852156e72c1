// The innermost step of a matmul: a tile of C that is summed in registers.
#pragma once
#include "vector.h"

enum {
    ROWS = 6,
    VECTORS = LANES == 16 ? 4 : 2,  // 24 sums for AVX-512's 32 registers, 12 for AVX2's 16
    PANEL = VECTORS * LANES,        // columns of B in a tile
    BLOCK_BYTES = 256 << 10,        // of B, to stay in the second-level cache
};

// How C is cut into tasks, and one task's part of it.
typedef struct { int64_t rows, columns, count; } Cuts;
typedef struct { int64_t top, bottom, first, last; } Part;

// By rows, at most `longest` each. Where few rows would leave each thread reading all of B, by columns too.
INLINE Cuts cut_product(int64_t rows, int64_t columns, int64_t longest, int64_t threads) {
    const int64_t across = min64(ceil_div(columns, PANEL), max64(1, threads / ceil_div(rows, longest)));
    const int64_t sharing = ceil_div(threads, across), down = ceil_div(rows, longest * sharing) * sharing;
    Cuts cuts = {ceil_div(rows, down * ROWS) * ROWS, ceil_div(columns, across * PANEL) * PANEL, 0};
    cuts.count = ceil_div(rows, cuts.rows) * ceil_div(columns, cuts.columns);
    return cuts;
}

INLINE Part part_of(Cuts cuts, int64_t index, int64_t rows, int64_t columns) {
    const int64_t across = ceil_div(columns, cuts.columns);
    const int64_t top = index / across * cuts.rows, first = index % across * cuts.columns;
    return (Part){top, min64(rows, top + cuts.rows), first, min64(columns, first + cuts.columns)};
}

typedef struct {
    void *c;
    int64_t c_stride, rows, columns;
    const float *start;  // what the sums start from: zeros if NULL, else a row of bias or sums so far
    int64_t start_stride;
    bool bf16;  // the type of C, which only a tile of pairs heeds
} Tile;

// Adds one float, or one pair, of each row of A.
INLINE void add_term(vec sums[ROWS][VECTORS], const float *const *a_rows, int64_t index, const float *b_row,
                     const int height, const int vectors, const int form) {
    // Widening one half at a time leaves enough registers for the sums.
    UNROLL for (int half = form == WIDENED_PAIRS; half >= 0; half--) {
#define FACTOR(values) (form != WIDENED_PAIRS ? (values) : half ? second_of(values) : first_of(values))
        vec b[VECTORS];
        UNROLL for (int v = 0; v < vectors; v++) b[v] = FACTOR(load(b_row, v * LANES, LANES, false));
        UNROLL for (int i = 0; i < height; i++) {
            const vec a = FACTOR(broadcast(a_rows[i] + index));
            UNROLL for (int v = 0; v < vectors; v++)
                sums[i][v] = add_products(sums[i][v], a, b[v], form == PAIRS ? PAIRS : FLOATS);
        }
#undef FACTOR
    }
}

// The lines that a tile prefetches: one for every four terms, `step` bytes apart.
typedef struct { const char *at; int64_t step; } Prefetch;

INLINE void prefetch_next(Prefetch *ahead) { __builtin_prefetch(ahead->at, 0, 2), ahead->at += ahead->step; }

// C = start + A B, where A[i, k] is a[i * a_stride + k * a_step] and B[k, j] is b[k * b_step + j]. The terms are floats
// or pairs, and `depth` counts them. Whole vectors of B's columns are read, however few C has.
void multiply_tile(bool in_pairs, const Tile *tile, const float *a, int64_t a_stride, int64_t a_step, const float *b,
                   int64_t b_step, int64_t depth, Prefetch ahead);
