// The innermost step of a matrix product: a tile of C that is summed in registers.
#pragma once
#include "vector.h"

enum {
    ROWS = 6,
    VECTORS = LANES == 16 ? 4 : 2,  // 24 sums for AVX-512's 32 registers, 12 for AVX2's 16
    PANEL = VECTORS * LANES,        // columns of B in a tile
};

typedef struct {
    float *c;
    int64_t c_stride, rows, columns;
    const float *start;  // what the sums start from: zeros if NULL, else a row of bias or C itself
    int64_t start_stride;
} Tile;

INLINE void add_term(vec sums[ROWS][VECTORS], const float *const *a_rows, int64_t index, const float *b_row) {
    vec b[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) b[v] = load(b_row, v * LANES, LANES, false);
    UNROLL for (int i = 0; i < ROWS; i++) {
        vec a = splat(a_rows[i][index]);
        UNROLL for (int v = 0; v < VECTORS; v++) sums[i][v] = add_product(sums[i][v], a, b[v]);
    }
}

// C = start + A B, where A[i, k] is a[i * a_stride + k * a_step] and B[k, j] is b[k * b_step + j].
// A whole PANEL of B's columns is read, however few C has.
// Meanwhile one line from `ahead` on is prefetched for every four terms, `ahead_step` floats apart.
INLINE void multiply_tile(Tile tile, const float *a, int64_t a_stride, const int64_t a_step, const float *b,
                          const int64_t b_step, int64_t depth, const float *ahead, int64_t ahead_step) {
    const float *a_rows[ROWS];
    vec sums[ROWS][VECTORS];
    UNROLL for (int i = 0; i < ROWS; i++) {
        a_rows[i] = a + min64(i, tile.rows - 1) * a_stride;
        UNROLL for (int v = 0; v < VECTORS; v++) sums[i][v] = splat(0);
        UNROLL for (int column = 0; column < PANEL; column += 16)
            __builtin_prefetch(tile.c + i * tile.c_stride + column);
    }
    int64_t k = 0;
    for (; k + 4 <= depth; k += 4, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        _Pragma("GCC unroll 2") for (int j = 0; j < 4; j++)
            add_term(sums, a_rows, (k + j) * a_step, b + (k + j) * b_step);
    }
    for (; k < depth; k++) add_term(sums, a_rows, k * a_step, b + k * b_step);
    if (tile.rows >= ROWS && tile.columns >= PANEL) {
        UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int v = 0; v < VECTORS; v++) {
            vec start = tile.start ? load(tile.start, i * tile.start_stride + v * LANES, LANES, false) : splat(0);
            store(tile.c, i * tile.c_stride + v * LANES, LANES, false, start + sums[i][v]);
        }
        return;
    }
    float edge[ROWS][PANEL];
    UNROLL for (int i = 0; i < ROWS; i++)
        UNROLL for (int v = 0; v < VECTORS; v++) store(edge[i], v * LANES, LANES, false, sums[i][v]);
    for (int64_t i = 0; i < min64(ROWS, tile.rows); i++)
        for (int64_t j = 0; j < min64(PANEL, tile.columns); j++)
            tile.c[i * tile.c_stride + j] = (tile.start ? tile.start[i * tile.start_stride + j] : 0) + edge[i][j];
}
