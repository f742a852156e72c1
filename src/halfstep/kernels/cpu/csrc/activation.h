// The activations that a kernel can apply on the way.
#pragma once
#include "gelu.h"

enum { NO_ACTIVATION, WITH_GELU, WITH_SILU, WITH_RELU };

// 1 + e^-x, with the exponent limited so that nothing overflows or becomes denormal.
INLINE vec sigmoid_denominator(vec x) { return power_of_two(clamped(x * -1.44269504f, -60, 60), false) + 1.0f; }

INLINE vec activated(vec x, int64_t activation) {
    if (activation == WITH_SILU) return x / sigmoid_denominator(x);
    if (activation == WITH_RELU) return rectified(x);
    return activation == WITH_GELU ? gelu(x) : x;
}

// Turns the gradient of `activated(x)` into that of x. Here as there, a NaN goes through.
INLINE vec through_activation(vec grad, vec x, int64_t activation) {
    if (activation == WITH_RELU) return choose(x <= 0.0f, splat(0), grad);
    if (activation == WITH_GELU) return grad * gelu_slope(x);
    if (activation != WITH_SILU) return grad;
    const vec sigmoid = 1.0f / sigmoid_denominator(x);
    return grad * sigmoid * (1.0f + x * (1.0f - sigmoid));
}

// Runs the statement with `activation` as a constant.
#define WITH_ACTIVATION(activation, which, ...)                                                 \
    do {                                                                                        \
        if ((which) == WITH_RELU) { const int activation = WITH_RELU; __VA_ARGS__; }            \
        else if ((which) == WITH_SILU) { const int activation = WITH_SILU; __VA_ARGS__; }       \
        else if ((which) == WITH_GELU) { const int activation = WITH_GELU; __VA_ARGS__; }       \
        else { const int activation = NO_ACTIVATION; __VA_ARGS__; }                             \
    } while (0)

// Works in place, on [rows, columns] of a matrix that a matmul has just written.
static inline void activate_block(float *block, int64_t stride, int64_t rows, int64_t columns, int64_t activation) {
    for (int64_t i = 0; activation && i < rows; i++)
        FOR_VECTORS(at, count, i * stride, i * stride + columns,
            store(block, at, count, false, activated(load(block, at, count, false), activation));
        );
}
