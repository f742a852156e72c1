// Prepacked matmuls and norms, for kernels that run all of a model's layers in one call.
#pragma once
#include <math.h>

#include "activation.h"

int panel_product(const float *x, float *panels, const float *bias, float *out, int64_t rows, int64_t outputs,
                  int64_t inputs, int64_t row_step, int64_t activation);
int bf16_matmul(const float *x, const int32_t *panels, const float *bias, float *out, int64_t rows, int64_t inputs,
                int64_t outputs, int64_t taps, int64_t stride, int64_t activation, int64_t has_dot, int64_t bf16);
int int8_matmul(const float *x, const int32_t *panels, const float *bias, float *out, int64_t rows, int64_t inputs,
                int64_t outputs, int64_t taps, int64_t stride, int64_t activation, int64_t has_dot, int64_t block,
                const float *centres, const float *gains, int64_t bf16);

enum { FP32, BF16, INT8 };

// Python writes these as a table of 64-bit fields.
typedef struct { const float *gain, *bias; } Norm;  // RMSNorm if there is no bias
typedef struct {
    int64_t format;
    void *panels;
    const float *bias, *centres, *gains;
    int64_t inputs, outputs, has_dot, block;
} Matrix;

static inline int multiply(const Matrix *m, const float *x, float *out, int64_t rows, int64_t activation) {
    if (m->format == FP32)
        return panel_product(x, m->panels, m->bias, out, rows, m->outputs, m->inputs, m->inputs, activation);
    if (m->format == BF16)
        return bf16_matmul(x, m->panels, m->bias, out, rows, m->inputs, m->outputs, 1, 1, activation, m->has_dot, false);
    return int8_matmul(x, m->panels, m->bias, out, rows, m->inputs, m->outputs, 1, 1, activation, m->has_dot, m->block,
                       m->centres, m->gains, false);
}

static inline void normalize(Norm norm, const float *x, float *out, int64_t width, float eps) {
    vec sum = splat(0), squares = splat(0);
    if (norm.bias) FOR_VECTORS(i, count, 0, width, sum += load(x, i, count, false););
    const float mean = sum_of(sum) / width;
    FOR_VECTORS(i, count, 0, width,
        const vec centred = first_lanes(count, load(x, i, count, false) - mean, 0);
        squares += centred * centred;
    );
    const float scale = 1 / sqrtf(sum_of(squares) / width + eps);
    FOR_VECTORS(i, count, 0, width,
        const vec scaled = (load(x, i, count, false) - mean) * scale * load(norm.gain, i, count, false);
        store(out, i, count, false, norm.bias ? scaled + load(norm.bias, i, count, false) : scaled);
    );
}
