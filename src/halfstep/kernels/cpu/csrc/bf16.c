// Inference matmuls with both factors rounded to bf16, and sums in fp32.
//
// A pair holds values i and i + LANES of a run of 2 * LANES.
#include "low_precision.h"

INLINE int64_t words_of(int64_t inputs) { return ceil_div(inputs, PADDED) * PADDED / 2; }

INLINE vec values_at(const float *row, int64_t at, int64_t width) {
    const int64_t count = max64(0, min64(LANES, width - at));
    return count == LANES ? load(row, at, LANES, false) : load(row, at, count & (LANES - 1), false);
}

INLINE void round_row(const Matmul *job, int32_t *words, const float *row) {
    const int64_t inputs = job->inputs;
    for (int64_t i = 0; i < words_of(inputs); i += LANES)
        *(vec *)(words + i) = round_and_pair(values_at(row, 2 * i, inputs), values_at(row, 2 * i + LANES, inputs));
}

static void pack_task(const void *context, int64_t panel, void *scratch) {
    const Matmul *job = context;
    const int64_t words = words_of(job->inputs);
    for (int64_t tap = 0; tap < job->taps; tap++) {
        for (int64_t j = 0; j < PANEL; j++) {
            const int64_t output = min64(panel * PANEL + j, job->outputs - 1);
            round_row(job, (int32_t *)scratch + j * (words + 16), job->x + (output * job->taps + tap) * job->inputs);
        }
        transpose(job->out + (panel * job->taps + tap) * words * PANEL, PANEL, scratch, words + 16, PANEL, words);
    }
}

// `weight` is [outputs, taps, inputs].
EXPORT int prepack_bf16(const float *weight, float *panels, int64_t inputs, int64_t outputs, int64_t taps) {
    const Matmul job = {.x = weight, .out = panels, .inputs = inputs, .outputs = outputs, .taps = taps};
    return run_tasks(pack_task, &job, ceil_div(outputs, PANEL), PANEL * (words_of(inputs) + 16) * 4);
}

INLINE void multiply(const Matmul *job, vec totals[ROWS][VECTORS], const int32_t *rows[ROWS], const int32_t *panel,
                     Prefetch ahead, const int height, const bool has_dot) {
    const int64_t words = words_of(job->inputs);
    const float *weights = (const float *)panel;
    vec sums[ROWS][VECTORS];
    UNROLL for (int i = 0; i < height; i++) UNROLL for (int v = 0; v < VECTORS; v++) sums[i][v] = splat(0);
    for (int64_t start = 0; start < job->taps * job->row_words; start += job->row_words)
        for (int64_t k = start; k < start + words; k += 2, weights += 2 * PANEL) {
            prefetch_next(&ahead);
            UNROLL for (int j = 0; j < 2; j++)
                add_term(sums, (const float **)rows, k + j, weights + j * PANEL, height, VECTORS,
                         has_dot ? PAIRS : WIDENED_PAIRS);
        }
    UNROLL for (int i = 0; i < height; i++) UNROLL for (int v = 0; v < VECTORS; v++) totals[i][v] = sums[i][v];
}

static void task(const void *job, int64_t index, void *scratch) {
    matmul_task(job, index, scratch, round_row, multiply);
}

EXPORT int bf16_matmul(const float *x, const int32_t *panels, const float *bias, float *out, int64_t rows,
                       int64_t inputs, int64_t outputs, int64_t taps, int64_t stride, int64_t activation,
                       int64_t has_dot, int64_t bf16) {
    const int64_t words = words_of(inputs);  // One more cache line keeps a tile's rows in different cache sets.
    Matmul job = {x, panels, bias, out, rows, inputs, outputs, taps, stride, activation, has_dot,
                  words + 16, taps * words * PANEL, .bf16 = bf16};
    return run_matmul(task, &job);
}
