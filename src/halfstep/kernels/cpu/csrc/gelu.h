// The exact GELU, not its tanh approximation.
#pragma once
#include "vector.h"

// The normal density at x, times sqrt(2 pi). It is cut off early, to avoid slow denormal numbers.
INLINE vec bell(vec x) {
    vec exponent = -0.5f * x * x;
    return choose(exponent < -30.0f, splat(0), power_of_two(larger(exponent, splat(-31)) * 1.44269504f, false));
}

// The probability of a value below x, within 1e-7: formula 26.2.17 of Abramowitz and Stegun.
INLINE vec normal_below(vec x) {
    vec t = 1.0f / (1.0f + 0.2316419f * magnitude(x));
    vec series = splat(1.330274429 * 0.3989422804);
    series = series * t - (float)(1.821255978 * 0.3989422804);
    series = series * t + (float)(1.781477937 * 0.3989422804);
    series = series * t - (float)(0.356563782 * 0.3989422804);
    series = series * t + (float)(0.319381530 * 0.3989422804);
    vec tail = series * t * bell(x);
    return choose(x < 0.0f, tail, 1.0f - tail);
}

INLINE vec gelu(vec x) { return x * normal_below(x); }
INLINE vec gelu_slope(vec x) { return normal_below(x) + 0.3989422804f * x * bell(x); }
