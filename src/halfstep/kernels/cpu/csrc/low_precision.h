// What the int8 and bf16 inference matmuls share. Inputs and outputs are fp32, or with `bf16` both in bf16.
//
// Each task converts its own rows of the input into 32-bit words, which stay in the L2 cache while the
// prepacked weight streams past. A row's result depends on no other row, so not on the batch either.
#pragma once
#include "activation.h"
#include "tasks.h"
#include "tile.h"

enum { PADDED = 64, INPUT_BYTES = 384 << 10 };  // Widths are padded to a multiple of the first.

// A convolution without padding. A linear layer has one tap and a stride of one.
typedef struct {
    const float *x;
    const int32_t *panels;
    const float *bias;
    float *out;
    int64_t rows, inputs, outputs, taps, stride, activation;
    bool has_dot;                    // whether the CPU has the type's dot-product instruction
    int64_t row_words, panel_words;  // the sizes of a converted row and of a panel
    const float *centres, *gains;    // int8 only: inputs are quantized as (x - centre) * gain
    int64_t block;                   // int8 only: the inputs that share a scale
    bool bf16;
    Cuts cuts;
} Matmul;

typedef void (*ConvertRow)(const Matmul *job, int32_t *words, const float *row);
// Fills `totals` for `height` rows. It calls `prefetch_next` once for every two words of a row.
typedef void (*MultiplyTile)(const Matmul *job, vec totals[ROWS][VECTORS], const int32_t *rows[ROWS],
                             const int32_t *panel, Prefetch ahead, int height, bool has_dot);

INLINE void finish_tile(const Matmul *job, vec totals[ROWS][VECTORS], void *out, int64_t rows, int64_t first,
                        const int activation, const bool bf16) {
    FOR_VECTORS(j, count, 0, min64(PANEL, job->outputs - first),
        const vec bias = job->bias ? load(job->bias, first + j, count, false) : splat(0);
        for (int64_t i = 0; i < rows; i++)
            store(out, i * job->outputs + j, count, bf16, activated(totals[i][j / LANES] + bias, activation));
    );
}

INLINE int64_t converted_words(const Matmul *job) { return (job->cuts.rows * job->stride + job->taps) * job->row_words; }

INLINE void matmul_task(const Matmul *job, int64_t index, int32_t *words, ConvertRow convert, MultiplyTile multiply) {
    const Part part = part_of(job->cuts, index, job->rows, job->outputs);
    const int64_t height = part.bottom - part.top, tiles = ceil_div(height, ROWS);
    float *widened = (float *)words + converted_words(job);
    for (int64_t i = 0; i < (height - 1) * job->stride + job->taps; i++) {
        const int64_t row = (part.top * job->stride + i) * job->inputs;
        if (job->bf16) FOR_VECTORS(c, count, 0, job->inputs, store(widened, c, count, false, load(job->x, row + c, count, true)););
        convert(job, words + i * job->row_words, job->bf16 ? widened : job->x + row);
    }

    const int64_t panel_bytes = job->panel_words * 4, across = max64(1, BLOCK_BYTES / 2 / panel_bytes) * PANEL;
    for (int64_t first = part.first; first < part.last; first += across)
        for (int64_t tile = 0; tile < tiles; tile++) {
            const int64_t top = tile * ROWS, count = min64(ROWS, height - top);
            const int32_t *rows[ROWS];
            UNROLL for (int i = 0; i < ROWS; i++)
                rows[i] = words + (top + min64(i, count - 1)) * job->stride * job->row_words;
            for (int64_t j = first; j < min64(first + across, part.last); j += PANEL) {
                const int32_t *panel = job->panels + j / PANEL * job->panel_words;
                // The tiles take turns to fetch the next block of the weight from memory.
                const char *next = (const char *)(panel + across / PANEL * job->panel_words);
                const Prefetch ahead = {next + tile * panel_bytes / tiles, min64(64, ceil_div(8 * PANEL, tiles))};
                void *out = element(job->out, (part.top + top) * job->outputs + j, job->bf16);
                for (int64_t i = 0; i < count; i++)
                    UNROLL for (int column = 0; column < PANEL; column += 16)
                        __builtin_prefetch(element(out, i * job->outputs + column, job->bf16), 1);
                vec totals[ROWS][VECTORS];
#define WITH(height) \
    (LANES == 16 && job->has_dot ? multiply(job, totals, rows, panel, ahead, height, true) \
                                 : multiply(job, totals, rows, panel, ahead, height, false))
                count > 2 ? WITH(ROWS) : WITH(2);  // Decoding often has only a row or two.
#undef WITH
                if (job->bf16) finish_tile(job, totals, out, count, j, job->activation, true);
                else if (job->activation == WITH_SILU) finish_tile(job, totals, out, count, j, WITH_SILU, false);
                else finish_tile(job, totals, out, count, j, job->activation, false);
            }
        }
}

INLINE int run_matmul(Task task, Matmul *job) {
    const int64_t row_bytes = job->row_words * 4, fitting = INPUT_BYTES / (row_bytes * job->stride);
    job->cuts = cut_product(job->rows, job->outputs, max64(48, min64(240, fitting)), thread_count());
    return run_tasks(task, job, job->cuts.count, (converted_words(job) + job->inputs) * 4);
}
