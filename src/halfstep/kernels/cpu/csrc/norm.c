// The passes over a packed [frames, channels] matrix that a norm, a gate, residuals, an activation and
// dropout need between them.
#include <math.h>
#include <stdlib.h>

#include "activation.h"
#include "dropout.h"
#include "tasks.h"

// A task is one utterance's frames of a band of channels.
typedef struct {
    const int64_t *offsets;
    int64_t utterances, channels, band;
} Grid;

typedef struct { int64_t utterance, begin, end, first, last; } Cell;

// Whole rows stream best, so bands are only as narrow as it takes to keep the threads busy.
static Grid make_grid(const int64_t *offsets, int64_t utterances, int64_t channels) {
    int64_t bands = ceil_div(3 * thread_count(), utterances);
    return (Grid){offsets, utterances, channels, 32 * ceil_div(channels, 32 * bands)};
}

static int64_t cell_count(Grid grid) { return grid.utterances * ceil_div(grid.channels, grid.band); }

static Cell cell_at(Grid grid, int64_t index) {
    int64_t bands = ceil_div(grid.channels, grid.band), u = index / bands, first = index % bands * grid.band;
    return (Cell){u, grid.offsets[u], grid.offsets[u + 1], first, min64(grid.channels, first + grid.band)};
}

// Moments: each utterance's mean and biased variance.

typedef struct {
    Grid grid;
    const void *x;
    float *mean, *variance;
    bool bf16;
} MomentsJob;

// Sums are taken about the first frame, so a large mean does not swamp a small variance.
INLINE void moments_cell(const MomentsJob job, Cell cell, vec *scratch, bool bf16) {
    const int64_t channels = job.grid.channels, vectors = ceil_div(cell.last - cell.first, LANES);
    memset(scratch, 0, 2 * vectors * sizeof(vec));
    for (int64_t t = cell.begin; t < cell.end; t++) {
        vec *sums = scratch;
        FOR_VECTORS(c, count, cell.first, cell.last,
            vec d = load(job.x, t * channels + c, count, bf16) - load(job.x, cell.begin * channels + c, count, bf16);
            sums[0] += d;
            sums[1] += d * d;
            sums += 2;
        );
    }
    const float frames = cell.end - cell.begin;
    vec *sums = scratch;
    FOR_VECTORS(c, count, cell.first, cell.last,
        vec origin = load(job.x, cell.begin * channels + c, count, bf16), offset = sums[0] / frames;
        store(job.mean, cell.utterance * channels + c, count, false, origin + offset);
        store(job.variance, cell.utterance * channels + c, count, false,
              larger(sums[1] / frames - offset * offset, splat(0)));
        sums += 2;
    );
}

static void moments_task(const void *context, int64_t index, void *scratch) {
    const MomentsJob *job = context;
    if (job->bf16) moments_cell(*job, cell_at(job->grid, index), scratch, true);
    else moments_cell(*job, cell_at(job->grid, index), scratch, false);
}

EXPORT int moments(const void *x, float *mean, float *variance, const int64_t *offsets, int64_t utterances,
                   int64_t channels, int64_t bf16) {
    MomentsJob job = {make_grid(offsets, utterances, channels), x, mean, variance, bf16};
    return run_tasks(moments_task, &job, cell_count(job.grid), 2 * job.grid.band * sizeof(float));
}

// Adds the moments' share to the gradient that x already has.

typedef struct {
    Grid grid;
    void *grad;
    const void *x;
    const float *mean, *mean_grad, *variance_grad;
    bool bf16;
} MomentsBackwardJob;

INLINE void moments_backward_cell(const MomentsBackwardJob job, Cell cell, bool bf16) {
    const int64_t channels = job.grid.channels, own = cell.utterance * channels;
    const float share = 1.0f / (cell.end - cell.begin);
    for (int64_t t = cell.begin; t < cell.end; t++)
        FOR_VECTORS(c, count, cell.first, cell.last,
            vec centred = load(job.x, t * channels + c, count, bf16) - load(job.mean, own + c, count, false);
            vec extra = load(job.mean_grad, own + c, count, false)
                      + (centred + centred) * load(job.variance_grad, own + c, count, false);
            vec grad = load(job.grad, t * channels + c, count, bf16) + share * extra;
            store(job.grad, t * channels + c, count, bf16, grad);
        );
}

static void moments_backward_task(const void *context, int64_t index, void *scratch) {
    (void)scratch;
    const MomentsBackwardJob *job = context;
    if (job->bf16) moments_backward_cell(*job, cell_at(job->grid, index), true);
    else moments_backward_cell(*job, cell_at(job->grid, index), false);
}

EXPORT int moments_backward(void *grad, const void *x, const float *mean, const float *mean_grad,
                            const float *variance_grad, const int64_t *offsets, int64_t utterances,
                            int64_t channels, int64_t bf16) {
    MomentsBackwardJob job = {make_grid(offsets, utterances, channels), grad, x, mean, mean_grad, variance_grad, bf16};
    return run_tasks(moments_backward_task, &job, cell_count(job.grid), 0);
}

// Batch norm: the utterances' moments, pooled into the factors that `activate` applies.

enum { SCALE, SHIFT, MEAN, VARIANCE };  // the rows of `factors`

INLINE float share_of(const int64_t *offsets, int64_t u, int64_t utterances) {
    return (float)(offsets[u + 1] - offsets[u]) / offsets[utterances];
}

INLINE vec inverse_root(vec x) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = 1 / sqrtf(x[lane]);
    return x;
}

// `means` and `variances` are each utterance's.
EXPORT int batch_norm(const void *x, const float *weight, const float *bias, float *factors, float *means,
                      float *variances, double eps, const int64_t *offsets, int64_t utterances, int64_t channels,
                      int64_t bf16) {
    if (moments(x, means, variances, offsets, utterances, channels, bf16)) return 1;
    FOR_VECTORS(c, count, 0, channels,
        vec mean = splat(0), variance = splat(0), scale = load(weight, c, count, false);
        for (int64_t u = 0; u < utterances; u++)
            mean += share_of(offsets, u, utterances) * load(means, u * channels + c, count, false);
        for (int64_t u = 0; u < utterances; u++) {
            vec apart = load(means, u * channels + c, count, false) - mean;
            vec own = load(variances, u * channels + c, count, false);
            variance += share_of(offsets, u, utterances) * (own + apart * apart);
        }
        scale *= inverse_root(variance + (float)eps);
        store(factors, SCALE * channels + c, count, false, scale);
        store(factors, SHIFT * channels + c, count, false, load(bias, c, count, false) - mean * scale);
        store(factors, MEAN * channels + c, count, false, mean);
        store(factors, VARIANCE * channels + c, count, false, variance);
    );
    return 0;
}

// Finishes `grad`, which is x's. The bias's gradient is the shift's, and `means_grad` may be NULL.
EXPORT int batch_norm_backward(void *grad, const void *x, const float *factors, const float *scale_grad,
                               const float *shift_grad, const float *means_grad, float *weight_grad, double eps,
                               const int64_t *offsets, int64_t utterances, int64_t channels, int64_t bf16) {
    const int64_t size = utterances * channels;
    float *rows = malloc(3 * size * sizeof(float));  // what `moments_backward` takes for each utterance
    if (!rows) return 1;
    FOR_VECTORS(c, count, 0, channels,
        const vec scale = load(factors, SCALE * channels + c, count, false);
        const vec mean = load(factors, MEAN * channels + c, count, false);
        const vec inverse = inverse_root(load(factors, VARIANCE * channels + c, count, false) + (float)eps);
        const vec of_shift = load(shift_grad, c, count, false);
        const vec of_weight = (load(scale_grad, c, count, false) - mean * of_shift) * inverse;
        store(weight_grad, c, count, false, of_weight);
        for (int64_t u = 0, at = c; u < utterances; u++, at += channels) {
            const float share = share_of(offsets, u, utterances);
            const vec of_own_mean = means_grad ? load(means_grad, at, count, false) : splat(0);
            store(rows, at, count, false, mean);
            store(rows, size + at, count, false, of_own_mean - share * scale * of_shift);
            store(rows, 2 * size + at, count, false, -0.5f * share * of_weight * scale * inverse);
        }
    );
    int failed = moments_backward(grad, x, rows, rows + size, rows + 2 * size, offsets, utterances, channels, bf16);
    free(rows);
    return failed;
}

// out = dropout(activation(shift + sum over i of xs[i] * scales[i])), with a row of `shift` and of
// each scale for every utterance, or one that `is_shared` by all. Their gradients always have a row for each.

typedef struct {
    Grid grid;
    int64_t branches, activation;
    const void *const *xs;
    const float *const *scales;
    const float *shift;
    void *out;  // in the backward pass its gradient, which is only read
    void *const *x_grads;  // from here on, backward only
    float *const *scale_grads;
    float *shift_grad;
    Dropout dropout;
    bool is_shared, bf16, streams;
} ActivateJob;

INLINE void activate_cell(const ActivateJob job, Cell cell, const int64_t branches, const int64_t activation,
                          const bool backward, const bool bf16) {
    const int64_t channels = job.grid.channels, own = cell.utterance * channels, factors = job.is_shared ? 0 : own;
    // Copies, which no store can change, stay in registers.
    const void *xs[branches];
    const float *scales[branches], *shift = job.shift + factors;
    void *x_grads[branches];
    float *scale_grads[branches], *shift_grad = backward ? job.shift_grad + own : NULL;
    const size_t bytes = (cell.last - cell.first) * sizeof(float);
    if (backward) memset(shift_grad + cell.first, 0, bytes);
    for (int64_t i = 0; i < branches; i++) {
        xs[i] = job.xs[i], scales[i] = job.scales[i] + factors;
        if (!backward) continue;
        x_grads[i] = job.x_grads[i], scale_grads[i] = job.scale_grads[i] + own;
        memset(scale_grads[i] + cell.first, 0, bytes);
    }
    for (int64_t t = cell.begin; t < cell.end; t++) {
        const int64_t row = t * channels;
        const uint32_t key = row_key(job.dropout, t);
        FOR_VECTORS(c, count, cell.first, cell.last,
            vec z = load(shift, c, count, false);
            for (int64_t i = 0; i < branches; i++) z += load(xs[i], row + c, count, bf16) * load(scales[i], c, count, false);
            if (!backward) {
                store_or_stream(job.out, row + c, count, bf16, job.streams, drop(activated(z, activation), job.dropout, key, c));
            } else {
                const vec grad = through_activation(drop(load(job.out, row + c, count, bf16), job.dropout, key, c), z, activation);
                add_to(shift_grad, c, count, grad);
                for (int64_t i = 0; i < branches; i++) {
                    add_to(scale_grads[i], c, count, grad * load(xs[i], row + c, count, bf16));
                    store_or_stream(x_grads[i], row + c, count, bf16, job.streams, grad * load(scales[i], c, count, false));
                }
            }
        );
    }
}

// The usual cases get loops of their own.
INLINE void activate_variants(const ActivateJob *job, Cell cell, bool backward, bool bf16) {
    if (job->branches == 1) WITH_ACTIVATION(activation, job->activation, activate_cell(*job, cell, 1, activation, backward, bf16));
    else if (job->branches == 2) activate_cell(*job, cell, 2, job->activation, backward, bf16);
    else activate_cell(*job, cell, job->branches, job->activation, backward, bf16);
}

static void activate_task(const void *context, int64_t index, void *scratch) {
    (void)scratch;
    const ActivateJob *job = context;
    const Cell cell = cell_at(job->grid, index);
    if (job->shift_grad && job->bf16) activate_variants(job, cell, true, true);
    else if (job->shift_grad) activate_variants(job, cell, true, false);
    else if (job->bf16) activate_variants(job, cell, false, true);
    else activate_variants(job, cell, false, false);
}

// With `shift_grad` this is the backward pass.
EXPORT int activate(const void *const *xs, const float *const *scales, const float *shift, void *out,
                    void *const *x_grads, float *const *scale_grads, float *shift_grad, int64_t branches,
                    int64_t activation, double dropout, int64_t seed, int64_t is_shared, const int64_t *offsets,
                    int64_t utterances, int64_t channels, int64_t bf16) {
    ActivateJob job = {make_grid(offsets, utterances, channels), branches, activation, xs, scales, shift, out,
                       x_grads, scale_grads, shift_grad, make_dropout(dropout, seed), is_shared, bf16};
    // With one branch, the arithmetic and not the memory sets the pace.
    job.streams = branches > 1;
    for (int64_t i = 0; i < branches; i++)
        job.streams &= is_for_streaming(shift_grad ? x_grads[i] : out, offsets[utterances], channels, bf16);
    return run_tasks(activate_task, &job, cell_count(job.grid), 0);
}
