// The matmuls of matmul.c on the calling thread alone, for kernels whose tasks are whole matmuls.
// With `bf16`, the strided factors hold bf16 values. The outputs are in fp32.
#pragma once
#include "tasks.h"
#include "tile.h"

typedef struct { float *at; int64_t step; } Strided;  // a matrix whose rows begin `step` floats apart

enum {
    FRAMES = 128,  // or pairs of them, that a correlation adds in one go
    WIDEST = BLOCK_BYTES / FRAMES / 4,
    STRIP = 48,  // columns of its `a` that are packed together: whole cache lines, and whole tiles
    CORRELATION_BYTES = FRAMES * (STRIP + WIDEST) * sizeof(float),
};

INLINE int64_t panel_floats(int64_t depth, int64_t columns) { return depth * ceil_div(columns, PANEL) * PANEL; }

// Packs b, [depth, columns], for `multiply_panels`.
void pack_panels(float *panels, const float *b, int64_t depth, int64_t columns, bool bf16);

// out = a b
void multiply_panels(Strided out, Strided a, float *panels, int64_t rows, int64_t depth, int64_t columns, bool bf16);

// out += a^T b, which is [rows, columns], with CORRELATION_BYTES of scratch space.
void add_correlation(float *out, Strided a, Strided b, int64_t frames, int64_t rows, int64_t columns, bool bf16,
                     void *scratch);
