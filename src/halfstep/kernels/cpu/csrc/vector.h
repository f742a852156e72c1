// Float vectors as wide as the instruction set that this file is compiled for.
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

// The tests also build 16 lanes for CPUs without AVX-512.
#if defined(__AVX512F__) && LANES == 16
#define AVX512 1
#else
#define AVX512 0
#endif

// Whether the AVX-512 build may use the instructions that round to bf16 and multiply its pairs.
extern bool has_bf16_instructions;

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

typedef float vec __attribute__((vector_size(LANES * 4), aligned(4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4), aligned(4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4), aligned(4)));
typedef uint16_t halfvec __attribute__((vector_size(LANES * 2), aligned(2)));

INLINE int64_t min64(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max64(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec magnitude(vec a) { return (vec)((ivec)a & 0x7fffffff); }

INLINE vec larger(vec a, vec b) {
#if AVX512 || (defined(__AVX2__) && LANES == 8)
    __asm__("vmaxps %0, %1, %0" : "+v"(a) : "v"(b));
    return a;
#else
    return choose(a < b, b, a);
#endif
}

INLINE vec rectified(vec x) { return larger(x, splat(0)); }  // a NaN goes through

// A NaN goes through. GCC would take two instructions for each limit.
INLINE vec clamped(vec x, float lowest, float highest) {
#if AVX512 || (defined(__AVX2__) && LANES == 8)
    __asm__("vmaxps %0, %1, %0; vminps %0, %2, %0" : "+&v"(x) : "v"(splat(lowest)), "v"(splat(highest)));
    return x;
#else
    return choose(x < lowest, splat(lowest), choose(x > highest, splat(highest), x));
#endif
}

// For inner loops whose sums fill the registers. Given `sum + a * b`, GCC reorders them and spills.
INLINE vec add_product(vec sum, vec a, vec b) {
#if AVX512 || (defined(__FMA__) && LANES == 8)
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

INLINE uvec lane_numbers(void) {
    uvec numbers;
    UNROLL for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
    return numbers;
}

INLINE vec from_bf16(halfvec halves) {
    uvec bits;
#if AVX512 || (defined(__AVX2__) && LANES == 8)
    __asm__("vpmovzxwd %1, %0" : "=v"(bits) : "vm"(halves));  // GCC would do it in two halves
#else
    bits = __builtin_convertvector(halves, uvec);
#endif
    return (vec)(bits << 16);
}

// Rounds to bf16: to nearest, ties to even.
INLINE halfvec to_bf16(vec values) {
#if AVX512
    if (has_bf16_instructions) {
        halfvec halves;
        __asm__ volatile("vcvtneps2bf16 %1, %0" : "=v"(halves) : "v"(values));
        return halves;
    }
#endif
    const uvec bits = (uvec)choose(values != values, splat(__builtin_nanf("")), values);
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, halfvec);
}

// Moves the first `count` lanes between a vector and memory.
#if AVX512
#define FIRST(count) "Yk"((uint16_t)((1u << (count)) - 1))
#define LOAD_FIRST(move, to, from, count) __asm__(move " %1, %0%{%2%}%{z%}" : "=v"(to) : "m"(*(from)), FIRST(count))
#define STORE_FIRST(move, to, from, count) __asm__(move " %1, %0%{%2%}" : "+m"(*(to)) : "v"(from), FIRST(count))
#else
#define LOAD_FIRST(move, to, from, count) memcpy(&to, from, (count) * sizeof to[0])
#define STORE_FIRST(move, to, from, count) memcpy(to, &(__typeof__(from)[]){from}, (count) * sizeof from[0])
#endif

// `count` elements from `index` on, of an array of fp32 or bf16. The other lanes are zero.
INLINE vec load(const void *array, int64_t index, int count, bool bf16) {
    if (bf16) {
        const halfvec *from = (const halfvec *)((const uint16_t *)array + index);
        if (count == LANES) return from_bf16(*from);
        halfvec halves = {0};
        LOAD_FIRST("vmovdqu16", halves, from, count);
        return from_bf16(halves);
    }
    const vec *from = (const vec *)((const float *)array + index);
    if (count == LANES) return *from;
    vec values = {0};
    LOAD_FIRST("vmovups", values, from, count);
    return values;
}

INLINE void store(void *array, int64_t index, int count, bool bf16, vec values) {
    if (bf16) {
        halfvec *to = (halfvec *)((uint16_t *)array + index), halves = to_bf16(values);
        if (count == LANES) *to = halves;
        else STORE_FIRST("vmovdqu16", to, halves, count);
    } else {
        vec *to = (vec *)((float *)array + index);
        if (count == LANES) *to = values;
        else STORE_FIRST("vmovups", to, values, count);
    }
}

// Whether an output is better written past the caches: it is too large for them, and its vectors are whole cache lines.
INLINE bool is_for_streaming(const void *matrix, int64_t rows, int64_t columns, bool bf16) {
    return AVX512 && !bf16 && rows * columns >= 1 << 19 && ((uintptr_t)matrix | columns * 4) % 64 == 0;
}

// As `store`. Streaming saves reading a line that is overwritten anyway. The end of a task orders such stores.
INLINE void store_or_stream(void *array, int64_t index, int count, bool bf16, bool streams, vec values) {
#if AVX512
    if (streams) return (void)({ __asm__("vmovntps %1, %0" : "=m"(*(vec *)((float *)array + index)) : "v"(values)); });
#endif
    store(array, index, count, bf16, values);
}

INLINE void *element(const void *array, int64_t index, bool bf16) { return (char *)array + index * (bf16 ? 2 : 4); }

// A pair is two bf16 values in the place of one float. The factors of a sum of products are stored as floats
// or as pairs. CPUs without the instruction that multiplies pairs widen them again, for the same products.
enum { FLOATS, PAIRS, WIDENED_PAIRS };

INLINE int pairs_form(void) { return AVX512 && has_bf16_instructions ? PAIRS : WIDENED_PAIRS; }

// Runs the statement with `form` as a constant.
#define WITH_FORM(form, bf16, ...)                                                   \
    do {                                                                             \
        if (!(bf16)) { const int form = FLOATS; __VA_ARGS__; }                       \
        else if (pairs_form() == PAIRS) { const int form = PAIRS; __VA_ARGS__; }     \
        else { const int form = WIDENED_PAIRS; __VA_ARGS__; }                        \
    } while (0)

INLINE vec rounded(vec values) { return from_bf16(to_bf16(values)); }
INLINE vec paired(vec first, vec second) { return (vec)((uvec)first >> 16 | (uvec)second); }  // of rounded values
INLINE vec first_of(vec pairs) { return (vec)((uvec)pairs << 16); }
INLINE vec second_of(vec pairs) { return (vec)((uvec)pairs & 0xffff0000); }

INLINE vec round_and_pair(vec first, vec second) {
#if AVX512
    if (has_bf16_instructions) {
        const uvec order = lane_numbers() * 0x10001 + (LANES << 16);
        __asm__ volatile("vcvtne2ps2bf16 %0, %1, %0; vpermw %0, %2, %0" : "+&v"(first) : "v"(second), "v"(order));
        return first;
    }
#endif
    return paired(rounded(first), rounded(second));
}

// Copies the bits, which arithmetic might not.
INLINE vec broadcast(const float *at) { return (vec)((uvec){0} + *(const uint32_t *)at); }

INLINE vec add_products(vec sum, vec a, vec b, const int form) {
#if AVX512
    if (form == PAIRS) {
        __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
#endif
    if (form == FLOATS) return add_product(sum, a, b);
    return add_product(add_product(sum, second_of(a), second_of(b)), first_of(a), first_of(b));
}

INLINE void add_to(float *array, int64_t index, int count, vec values) {
    store(array, index, count, false, load(array, index, count, false) + values);
}

// `values` in the first `count` lanes and `filler` in the others.
INLINE vec first_lanes(int count, vec values, float filler) {
    return count == LANES ? values : choose((ivec)lane_numbers() < count, values, splat(filler));
}

// Lanes are combined in halves, which the compiler turns into shuffles.
#define FOLD_LANES(values, combine)                                                       \
    float lanes[LANES];                                                                   \
    memcpy(lanes, &values, sizeof lanes);                                                 \
    UNROLL for (int half = LANES / 2; half; half /= 2)                                    \
        UNROLL for (int i = 0; i < half; i++) {                                           \
            float a = lanes[i], b = lanes[i + half];                                      \
            lanes[i] = combine;                                                           \
        }                                                                                 \
    return lanes[0]

INLINE float sum_of(vec values) { FOLD_LANES(values, a + b); }
INLINE float largest_of(vec values) { FOLD_LANES(values, a > b ? a : b); }

// Runs the body for each vector of [begin, end), with `at` and `count` set. The body is compiled
// twice, so that whole vectors pay nothing for the partial one at the end.
#define FOR_VECTORS(at, count, begin, end, ...)                  \
    do {                                                         \
        int64_t at = (begin);                                    \
        const int64_t end_ = (end);                              \
        for (; at + LANES <= end_; at += LANES) {                \
            const int count = LANES;                             \
            __VA_ARGS__                                          \
        }                                                        \
        if (at < end_) {                                         \
            const int count = (int)(end_ - at) & (LANES - 1);    \
            __VA_ARGS__                                          \
        }                                                        \
    } while (0)

// e^x within 2 units in the last place. It is 0 below -87, so no denormal number is ever made.
INLINE vec exponential(vec x) {
    ivec underflows = x < -87.0f;
    x = choose(x > 88.0f, splat(88.0f), x);
    vec shifted = x * 1.44269504f + 12582912.0f;  // 1.5 * 2^23: the low bits now hold round(x / ln 2)
    vec n = shifted - 12582912.0f;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec series = splat(1.0f / 5040);
    series = series * r + 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    return choose(underflows, splat(0), series * (vec)(((uvec)shifted + 127) << 23));
}

// 2^x for x between -126 and 127: within 2e-7, or within 1e-4 for a result that is rounded to bf16 anyway.
INLINE vec power_of_two(vec x, const bool is_for_bf16) {
    const vec shifted = x + 12583039.0f, r = x - (shifted - 12583039.0f);  // as in `exponential`, plus 127
    vec series = splat(1.5403530e-4f);
    series = series * r + 1.3333558e-3f;
    series = series * r + 9.6181291e-3f;
    series = series * r + 5.5504109e-2f;
    series = series * r + 0.24022651f;
    series = series * r + 0.69314718f;
    if (is_for_bf16) series = (5.500893e-2f * r + 0.24221096f) * r + 0.69328293f;
    return (series * r + 1.0f) * (vec)((uvec)shifted << 23);
}

// A softmax's term, given its distance from the largest. It is 0 below e^-40, or products would turn into slow denormal numbers.
INLINE vec softmax_term(vec below, const bool is_for_bf16) {
    return choose(below < -40.0f, splat(0), power_of_two(larger(below, splat(-41)) * 1.44269504f, is_for_bf16));
}

// Interleaves the lanes of the lower (0) or the upper (1) halves of two vectors.
#define ZIP(half, lane) (half) * LANES / 2 + (lane), (half) * LANES / 2 + LANES + (lane)
#if LANES == 16
#define ZIPPED(half) ZIP(half, 0), ZIP(half, 1), ZIP(half, 2), ZIP(half, 3), ZIP(half, 4), ZIP(half, 5), ZIP(half, 6), ZIP(half, 7)
#elif LANES == 8
#define ZIPPED(half) ZIP(half, 0), ZIP(half, 1), ZIP(half, 2), ZIP(half, 3)
#else
#define ZIPPED(half) ZIP(half, 0), ZIP(half, 1)
#endif
#ifdef __clang__
#define INTERLEAVE(a, b, half) __builtin_shufflevector(a, b, ZIPPED(half))
#else
#define INTERLEAVE(a, b, half) __builtin_shuffle(a, b, (ivec){ZIPPED(half)})
#endif

// Sets to[j, i] = from[i, j] for any 32-bit values. Both sizes are rounded up to whole vectors.
static inline void transpose(float *to, int64_t to_step, const float *from, int64_t from_step, int64_t rows,
                             int64_t columns) {
    for (int64_t i = 0; i < rows; i += LANES)
        for (int64_t j = 0; j < columns; j += LANES) {
            vec square[LANES], next[LANES];
            UNROLL for (int n = 0; n < LANES; n++) square[n] = load(from, (i + n) * from_step + j, LANES, false);
            UNROLL for (int round = 1; round < LANES; round *= 2) {
                UNROLL for (int n = 0; n < LANES / 2; n++) {
                    next[2 * n] = INTERLEAVE(square[n], square[n + LANES / 2], 0);
                    next[2 * n + 1] = INTERLEAVE(square[n], square[n + LANES / 2], 1);
                }
                UNROLL for (int n = 0; n < LANES; n++) square[n] = next[n];
            }
            UNROLL for (int n = 0; n < LANES; n++) store(to, (j + n) * to_step + i, LANES, false, square[n]);
        }
}
