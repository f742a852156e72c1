// A file of its own keeps this from being inlined. Inside a larger function, GCC spills the addresses of A's rows,
// and loading them again at every term costs a fifth of the speed.
#include "tile.h"

static __attribute__((noinline)) void store_edge(const Tile *tile, vec sums[ROWS][VECTORS], bool bf16) {
    for (int64_t i = 0; i < min64(ROWS, tile->rows); i++)
        FOR_VECTORS(j, count, 0, tile->columns,
            const vec start = tile->start ? load(tile->start, i * tile->start_stride + j, count, false) : splat(0);
            store(tile->c, i * tile->c_stride + j, count, bf16, start + sums[i][j / LANES]);
        );
}

INLINE void store_rows(const Tile tile, vec sums[ROWS][VECTORS], const int vectors, const bool bf16) {
    UNROLL for (int i = 0; i < ROWS; i++) {
        if (i >= tile.rows) return;
        UNROLL for (int v = 0; v < vectors; v++) store(tile.c, i * tile.c_stride + v * LANES, LANES, bf16, sums[i][v]);
    }
}

INLINE void store_tile(const Tile *tile, vec sums[ROWS][VECTORS], const int vectors, bool bf16) {
    if (tile->columns < vectors * LANES) {
        vec edge[ROWS][VECTORS];  // a copy, since `sums` can stay in registers only if nothing points to it
        UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int v = 0; v < vectors; v++) edge[i][v] = sums[i][v];
        return store_edge(tile, edge, bf16);
    }
    const float *start = tile->start;
    if (start)
        UNROLL for (int i = 0; i < ROWS; i++) {
            UNROLL for (int v = 0; v < vectors; v++) sums[i][v] += load(start, v * LANES, LANES, false);
            start += i + 1 < tile->rows ? tile->start_stride : 0;
        }
    if (bf16) store_rows(*tile, sums, vectors, true);
    else store_rows(*tile, sums, vectors, false);
}

INLINE void multiply_vectors(const int vectors, const int form, const Tile *tile, const float *a, int64_t a_stride,
                             int64_t a_step, const float *b, int64_t b_step, int64_t depth, Prefetch ahead) {
    const bool bf16 = form != FLOATS && tile->bf16;
    const float *a_rows[ROWS];
    vec sums[ROWS][VECTORS];
    UNROLL for (int i = 0; i < ROWS; i++) {
        a_rows[i] = a;
        UNROLL for (int v = 0; v < vectors; v++) sums[i][v] = splat(0);
        a += i + 1 < tile->rows ? a_stride : 0;
    }
    int64_t index = 0;
    // The empty statement hides the steps, or GCC would keep an address for each row and term. With UNROLL, it would
    // unroll the outer loop too, beyond the size of the micro-op cache.
#define ADD_TERM \
    add_term(sums, a_rows, index, b, ROWS, vectors, form), index += a_step, b += b_step; __asm__("" : "+r"(index), "+r"(b))
#define ADD_FOUR_TERMS prefetch_next(&ahead); ADD_TERM; ADD_TERM; ADD_TERM; ADD_TERM
    // C's lines are fetched one by one, since all at once would hold up the loads of B.
    enum { LINES = (PANEL + 15) / 16 };
    const uint64_t c_bytes = tile->c_stride * (bf16 ? 2 : 4), lines = min64(depth / 4, ROWS * LINES);
    for (uint64_t line = 0; line < lines; line++) {
        __builtin_prefetch((const char *)tile->c + line / LINES * c_bytes + line % LINES * 64);
        ADD_FOUR_TERMS;
    }
    for (const int64_t end = depth / 4 * 4 * a_step; index != end;) { ADD_FOUR_TERMS; }
    for (const int64_t end = depth * a_step; index != end;) { ADD_TERM; }
#undef ADD_FOUR_TERMS
#undef ADD_TERM
    store_tile(tile, sums, vectors, bf16);
}

void multiply_tile(bool in_pairs, const Tile *tile, const float *a, int64_t a_stride, int64_t a_step, const float *b,
                   int64_t b_step, int64_t depth, Prefetch ahead) {
#define WITH(vectors) WITH_FORM(form, in_pairs, multiply_vectors(vectors, form, tile, a, a_stride, a_step, b, b_step, depth, ahead))
    // Fewer than two vectors would leave too few sums to keep the multipliers busy.
    if (VECTORS == 2 || tile->columns > PANEL - LANES) WITH(VECTORS);
    else if (tile->columns > PANEL / 2) WITH(VECTORS - 1);
    else WITH(VECTORS / 2);
#undef WITH
}
