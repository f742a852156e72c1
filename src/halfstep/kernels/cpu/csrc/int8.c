// Inference matmuls in int8. The rows of both factors have a scale for each block of up to 256 values, so
// that an outlier coarsens only its own block.
//
// A 32-bit word holds values i, i + 16, i + 32 and i + 48 of a run of 64. Inputs are stored plus 128, since
// the instructions want one factor unsigned; each block's sums start from a value that takes this out again.
//
// With a dot-product instruction (VNNI) the sums have 32 bits. Without one, a block is a single run, and each
// half of it is summed in 16 bits, which takes half the multiplications of widening every product. That is
// exact, because
//   - the scales keep the norms of both factors' halves so small that their dot product fits (Cauchy-Schwarz),
//     and what overflows on the way wraps around and comes back;
//   - two weights of one sign that vpmaddubsw adds never pass 128 together, so it never saturates.
// Weights always meet these limits, so that a quantized model runs on either kind of CPU.
#include <math.h>

#include "low_precision.h"

enum {
    RUN = PADDED,
    WORDS = RUN / 4,
    LARGEST_BLOCK = 256,
    INPUT_NORM = 170,  // their product is below 2^15
    WEIGHT_NORM = 192,
    ROUNDING = 3,  // the most that rounding adds to the norm of half a run: sqrt(32) / 2
};

typedef int8_t bytevec __attribute__((vector_size(LANES), aligned(1)));

// Returns the larger, or NaN if `b` is NaN.
INLINE float at_least(float a, float b) { return a > b ? a : b; }

// Returns the smallest scale that keeps the values within 127, or NaN if one of them is not finite.
INLINE float scale_for_range(const float *values, int64_t count) {
    ivec top = {0};  // As integers, infinity and NaN are the largest.
    for (int64_t i = 0; i < count; i += LANES) {
        const ivec bits = (ivec)magnitude(load(values, i, LANES, false));
        top = (ivec)choose(bits > top, (vec)bits, (vec)top);
    }
    return at_least(1e-15f, largest_of((vec)top) * (1.0f / 127) + sum_of((vec)top * 0));
}

// Returns the smallest scale that keeps the norm of each half of a run within `norm`.
INLINE float scale_for_norm(const float *run, int norm) {
    vec low = splat(0), high = splat(0);
    UNROLL for (int i = 0; i < RUN / 2; i += LANES) {
        const vec a = load(run, i, LANES, false), b = load(run, RUN / 2 + i, LANES, false);
        low += a * a, high += b * b;
    }
    return sqrtf(at_least(sum_of(low), sum_of(high))) * (1.0f / (norm - ROUNDING));
}

// The low byte of each lane is the value over the scale, plus `zero`: adding 1.5 * 2^23 rounds it to there.
INLINE uvec quantized(const float *values, int64_t at, float gain, int zero) {
    return (uvec)(load(values, at, LANES, false) * gain + (12582912.0f + zero));
}

// Each block of a converted row is its words, then its scale.
INLINE void quantize_row(const Matmul *job, int32_t *words, const float *row) {
    const int64_t block = job->block;
    float values[LARGEST_BLOCK];
    for (int64_t first = 0; first < job->inputs; first += block) {
        if (first + block > job->inputs) memset(values, 0, sizeof values);
        FOR_VECTORS(c, count, first, min64(first + block, job->inputs),
            const vec centred = load(row, c, count, false) - load(job->centres, c, count, false);
            store(values, c - first, LANES, false, centred * load(job->gains, c, count, false));
        );
        float scale = scale_for_range(values, block);
        if (!job->has_dot) scale = at_least(scale_for_norm(values, INPUT_NORM), scale);
        const float gain = 1 / scale;
        for (int64_t run = 0; run < block; run += RUN, words += WORDS)
            UNROLL for (int i = 0; i < WORDS; i += LANES) {
                uvec word = {0};
                UNROLL for (int byte = 0; byte < 4; byte++)
                    word |= (quantized(values, run + byte * WORDS + i, gain, 128) & 255) << 8 * byte;
                *(uvec *)(words + i) = word;
            }
        memcpy(words++, &scale, sizeof scale);
    }
}

typedef struct {
    const float *weight;
    int8_t *values;  // [outputs, width]
    float *scales;   // [outputs, width / block]
    int32_t *panels;
    int64_t outputs, width, block, packed_block;
    bool has_dot;
} Weights;

static void quantize_task(const void *context, int64_t panel, void *scratch) {
    (void)scratch;
    const Weights job = *(const Weights *)context;
    const int64_t end = min64((panel + 1) * PANEL, job.outputs) * job.width;
    for (int64_t first = panel * PANEL * job.width; first < end; first += job.block) {
        const float *block = job.weight + first;
        float scale = scale_for_range(block, job.block);
        vec pairs = splat(0);
        for (int64_t half = 0; half < job.block; half += RUN / 2) {
            if (half % RUN == 0) scale = at_least(scale_for_norm(block + half, WEIGHT_NORM), scale);
            for (int64_t i = half; i < half + WORDS; i += LANES)
                pairs = larger(pairs, magnitude(load(block, i, LANES, false) + load(block, i + WORDS, LANES, false)));
        }
        job.scales[first / job.block] = scale = at_least(largest_of(pairs) * (1.0f / 127), scale);
        for (int64_t i = 0; i < job.block; i += LANES)
            *(bytevec *)(job.values + first + i) = __builtin_convertvector(quantized(block, i, 1 / scale, 0), bytevec);
    }
}

EXPORT int quantize_int8(const float *weight, int8_t *values, float *scales, int64_t outputs, int64_t width,
                         int64_t block) {
    const Weights job = {weight, values, scales, NULL, outputs, width, block};
    return run_tasks(quantize_task, &job, ceil_div(outputs, PANEL), 0);
}

INLINE ivec signed_byte(ivec words, int byte) { return (ivec)((uvec)words << (24 - 8 * byte)) >> 24; }

// Each block of a panel is where the sums start, then the words, then the scales.
static void pack_task(const void *context, int64_t panel, void *scratch) {
    const Weights job = *(const Weights *)context;
    const int64_t words = job.packed_block / 4;
    int32_t *to = job.panels + panel * (job.width / job.packed_block) * (words + 2) * PANEL;
    for (int64_t first = 0; first < job.width; first += job.packed_block, to += (words + 2) * PANEL) {
        for (int64_t j = 0; j < PANEL; j++) {
            const int64_t at = min64(panel * PANEL + j, job.outputs - 1) * job.width + first;
            memcpy(to + (words + 1) * PANEL + j, job.scales + at / job.block, sizeof(float));
            for (int64_t i = 0; i < words; i += LANES) {
                const int8_t *values = job.values + at + i / WORDS * RUN + i % WORDS;
                uvec word = {0};
                UNROLL for (int byte = 0; byte < 4; byte++)
                    word |= (__builtin_convertvector(*(const bytevec *)(values + byte * WORDS), uvec) & 255) << 8 * byte;
                *(uvec *)((int32_t *)scratch + j * words + i) = word;
            }
        }
        transpose((float *)to + PANEL, PANEL, scratch, words, PANEL, words);
        for (int v = 0; v < VECTORS; v++) {
            ivec low = {0}, high = {0};
            for (int64_t i = 1; i <= words; i++) {
                const ivec word = ((const ivec *)to)[i * VECTORS + v];
                low -= 128 * (signed_byte(word, 0) + signed_byte(word, 1));
                high -= 128 * (signed_byte(word, 2) + signed_byte(word, 3));
            }
            ((ivec *)to)[v] = job.has_dot ? low + high : (low & 0xffff) | (ivec)((uvec)high << 16);
        }
    }
}

EXPORT int prepack_int8(int8_t *values, float *scales, int32_t *panels, int64_t outputs, int64_t width, int64_t block,
                        int64_t packed_block, int64_t has_dot) {
    const Weights job = {NULL, values, scales, panels, outputs, width, block, packed_block, has_dot};
    return run_tasks(pack_task, &job, ceil_div(outputs, PANEL), PANEL * LARGEST_BLOCK);
}

#if (defined(__AVX512BW__) && LANES == 16) || (defined(__AVX2__) && LANES == 8)
INLINE ivec add_bytes(ivec sums, ivec inputs, ivec weights, const bool has_dot) {
    ivec pairs;
    if (LANES == 16 && has_dot) __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
    else __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
                          : "+v"(sums), "=&v"(pairs) : "v"(inputs), "v"(weights));
    return sums;
}

INLINE ivec widened(ivec sums, const bool has_dot) {
    if (!has_dot) __asm__ volatile("vpmaddwd %1, %0, %0" : "+v"(sums) : "vm"((ivec){0} + 0x10001));
    return sums;
}
#else  // This emulates vpdpbusd, slowly.
static __attribute__((noinline)) ivec add_bytes(ivec sums, ivec inputs, ivec weights, const bool has_dot) {
    (void)has_dot;
    for (int byte = 0; byte < 4; byte++) sums += (inputs >> 8 * byte & 255) * signed_byte(weights, byte);
    return sums;
}

INLINE ivec widened(ivec sums, const bool has_dot) { return (void)has_dot, sums; }
#endif

INLINE void multiply(const Matmul *job, vec totals[ROWS][VECTORS], const int32_t *rows[ROWS], const int32_t *panel,
                     Prefetch ahead, const int height, const bool has_dot) {
    const int64_t words = job->block / 4;
    const ivec *weights = (const ivec *)panel;
    UNROLL for (int i = 0; i < height; i++) UNROLL for (int v = 0; v < VECTORS; v++) totals[i][v] = splat(0);
    for (int64_t k = 0; k < job->taps * job->row_words; k++, weights += VECTORS) {
        ivec sums[ROWS][VECTORS];
        UNROLL for (int i = 0; i < height; i++) UNROLL for (int v = 0; v < VECTORS; v++) sums[i][v] = weights[v];
        weights += VECTORS;
        const int64_t end = k + words;
        do {
            UNROLL for (int n = 0; n < 4; n++, k++, weights += VECTORS) {
                if (n % 2 == 0) prefetch_next(&ahead);
                ivec b[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; v++) b[v] = weights[v];
                UNROLL for (int i = 0; i < height; i++) {
                    const ivec a = (ivec){0} + rows[i][k];
                    UNROLL for (int v = 0; v < VECTORS; v++) sums[i][v] = add_bytes(sums[i][v], a, b[v], has_dot);
                }
            }
        } while (k < end);
        __asm__ volatile("" : : "r"(totals) : "memory");  // the totals stay out of the registers
        UNROLL for (int i = 0; i < height; i++) UNROLL for (int v = 0; v < VECTORS; v++) {
            const vec sum = __builtin_convertvector(widened(sums[i][v], has_dot), vec);
            totals[i][v] += sum * (vec)weights[v] * ((const float *)rows[i])[k];
        }
    }
}

static void task(const void *job, int64_t index, void *scratch) {
    matmul_task(job, index, scratch, quantize_row, multiply);
}

EXPORT int int8_matmul(const float *x, const int32_t *panels, const float *bias, float *out, int64_t rows,
                       int64_t inputs, int64_t outputs, int64_t taps, int64_t stride, int64_t activation,
                       int64_t has_dot, int64_t block, const float *centres, const float *gains, int64_t bf16) {
    const int64_t blocks = ceil_div(inputs, block);
    Matmul job = {x, panels, bias, out, rows, inputs, outputs, taps, stride, activation, has_dot,
                  blocks * (block / 4 + 1), taps * blocks * (block / 4 + 2) * PANEL, centres, gains, block, bf16};
    return run_matmul(task, &job);
}
