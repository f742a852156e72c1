// The depthwise half of a FastConformer's subsampling stage, 3x3 with a stride of 2.
//
// For the first such stage it also computes the convolution from features before it, with its ReLU, three
// rows at a time. That output is the largest in the network, and so is never written to memory: the
// backward pass computes it again.
#include "tasks.h"
#include "vector.h"

enum { TASK_ROWS = 16 };

typedef struct {
    const void *x;                      // [frames, bands, channels], or the features as [frames, bands] in fp32
    const float *first, *depthwise;     // [10, channels]: nine taps, then the bias. `first` may be NULL.
    void *out;                          // [frames, bands, channels]; in the backward pass its gradient
    const int64_t *offsets, *out_offsets;
    int64_t utterances, bands, channels, before;  // `before` is the padding there; 1 comes after
    bool bf16;
    void *x_grad;                       // from here on, backward only. It is NULL with `first`.
    float *sums;                        // [parts, 2, 10, channels] of zeros: the gradients of `first` and `depthwise`
    int64_t parts;
} Job;

INLINE int64_t halved(const Job *job, int64_t size) { return (size + job->before) / 2; }

// Copies the three rows that row `time` of the first convolution reads, each padded to bands + 4.
INLINE void read_features(const Job *job, float *rows, const float *features, int64_t frames, int64_t time) {
    const int64_t bands = job->bands;
    memset(rows, 0, 3 * (bands + 4) * sizeof(float));
    for (int64_t i = 0, t = 2 * time - job->before; i < 3; i++, t++)
        if (t >= 0 && t < frames) memcpy(rows + i * (bands + 4) + job->before, features + t * bands, bands * sizeof(float));
}

// Writes row `time` of the first convolution's output.
static void first_row(const Job *job, float *to, const float *features, int64_t frames, int64_t time) {
    const int64_t bands = job->bands, channels = job->channels;
    float rows[3][bands + 4];
    read_features(job, *rows, features, frames, time);
    FOR_VECTORS(c, count, 0, channels,
        vec taps[10];
        UNROLL for (int n = 0; n < 10; n++) taps[n] = load(job->first, n * channels + c, count, false);
        for (int64_t band = 0; band < halved(job, bands); band++) {
            vec sum = taps[9];
            UNROLL for (int n = 0; n < 9; n++) sum += taps[n] * rows[n / 3][2 * band + n % 3];
            store(to, band * channels + c, count, false, rectified(sum));
        }
    );
}

// `rows` has NULL for padding.
INLINE void depthwise_row(const Job *job, void *to, const void *rows[3], int64_t bands, const bool is_bf16) {
    const int64_t channels = job->channels;
    for (int64_t band = 0; band < halved(job, bands); band++) {
        const void *inputs[9], *taps[9];
        int used = 0;
        for (int n = 0; n < 9; n++) {
            const int64_t at = 2 * band + n % 3 - job->before;
            if (rows[n / 3] && at >= 0 && at < bands)
                inputs[used] = element(rows[n / 3], at * channels, is_bf16), taps[used++] = job->depthwise + n * channels;
        }
        FOR_VECTORS(c, count, 0, channels,
            vec sum = load(job->depthwise, 9 * channels + c, count, false);
            for (int n = 0; n < used; n++) sum += load(taps[n], c, count, false) * load(inputs[n], c, count, is_bf16);
            store(to, band * channels + c, count, job->bf16, sum);
        );
    }
}

static void separable_task(const void *context, int64_t index, void *scratch) {
    const Job *job = context;
    const int64_t bands = job->first ? halved(job, job->bands) : job->bands, row_size = bands * job->channels;
    const int64_t begin = index * TASK_ROWS, end = min64(begin + TASK_ROWS, job->out_offsets[job->utterances]);
    for (int64_t row = begin, u = 0; row < end; row++) {
        while (job->out_offsets[u + 1] <= row) u++;
        const int64_t start = job->offsets[u], frames = job->offsets[u + 1] - start, time = row - job->out_offsets[u];
        const void *rows[3] = {NULL, NULL, NULL};
        for (int64_t i = 0, t = 2 * time - job->before; i < 3; i++, t++) {
            if (t < 0 || t >= (job->first ? halved(job, frames) : frames)) continue;
            float *kept = (float *)scratch + t % 3 * row_size;
            rows[i] = job->first ? kept : element(job->x, (start + t) * row_size, job->bf16);
            const bool is_kept = i == 0 && row > begin && time > 0;  // It was the previous row's last.
            if (job->first && !is_kept) first_row(job, kept, (const float *)job->x + start * job->bands, frames, t);
        }
        void *to = element(job->out, row * halved(job, bands) * job->channels, job->bf16);
        if (job->bf16 && !job->first) depthwise_row(job, to, rows, bands, true);
        else depthwise_row(job, to, rows, bands, false);
    }
}

// Takes one row of the depthwise convolution's input, which is row `row` of `x` unless it comes from the padded
// `features`. `grads` has the gradient's rows that read it with each tap in time, or NULL.
INLINE void row_gradients(const Job *job, float *sums, const float *features, int64_t row, const void *grads[3],
                          int64_t bands, const bool has_first, const bool bf16) {
    const int64_t channels = job->channels, out_bands = halved(job, bands), pitch = job->bands + 4, before = job->before;
    float *own = sums + 10 * channels;
    FOR_VECTORS(c, count, 0, channels,
        // Both are indexed from the padding on.
        vec inputs[2 * out_bands + 2], input_grads[2 * out_bands + 2], taps[10];
        for (int64_t band = 0; band < 2 * out_bands + 2; band++) inputs[band] = input_grads[band] = splat(0);
        if (has_first) UNROLL for (int n = 0; n < 10; n++) taps[n] = load(job->first, n * channels + c, count, false);
        for (int64_t band = 0; band < bands; band++) {
            vec sum = has_first ? taps[9] : load(job->x, (row * bands + band) * channels + c, count, bf16);
            if (has_first) UNROLL for (int n = 0; n < 9; n++) sum += taps[n] * features[n / 3 * pitch + 2 * band + n % 3];
            inputs[before + band] = has_first ? rectified(sum) : sum;
        }
        for (int i = 0; i < 3; i++) {
            if (!grads[i]) continue;
            vec totals[3] = {0};
            UNROLL for (int j = 0; j < 3; j++) taps[j] = load(job->depthwise, (3 * i + j) * channels + c, count, false);
            for (int64_t band = 0; band < out_bands; band++) {
                const vec grad = load(grads[i], band * channels + c, count, bf16);
                UNROLL for (int j = 0; j < 3; j++)
                    totals[j] += grad * inputs[2 * band + j], input_grads[2 * band + j] += grad * taps[j];
            }
            UNROLL for (int j = 0; j < 3; j++) add_to(own, (3 * i + j) * channels + c, count, totals[j]);
        }
        vec totals[10] = {0};
        for (int64_t band = 0; band < bands; band++) {
            vec grad = input_grads[before + band];
            if (!has_first) {
                store(job->x_grad, (row * bands + band) * channels + c, count, bf16, grad);
                continue;
            }
            totals[9] += grad = choose(inputs[before + band] > 0.0f, grad, splat(0));
            UNROLL for (int n = 0; n < 9; n++) totals[n] += grad * features[n / 3 * pitch + 2 * band + n % 3];
        }
        if (has_first) UNROLL for (int n = 0; n < 10; n++) add_to(sums, n * channels + c, count, totals[n]);
    );
}

// A part has the input rows that are the first two under each of some output rows, and the rest of an utterance.
static void gradient_task(const void *context, int64_t part, void *scratch) {
    const Job *job = context;
    const int64_t bands = job->first ? halved(job, job->bands) : job->bands, total = job->out_offsets[job->utterances];
    const int64_t row_size = halved(job, bands) * job->channels;
    float *sums = job->sums + part * 20 * job->channels;
    for (int64_t row = total * part / job->parts, u = 0; row < total * (part + 1) / job->parts; row++) {
        while (job->out_offsets[u + 1] <= row) u++;
        const int64_t start = job->offsets[u], frames = job->offsets[u + 1] - start, time = row - job->out_offsets[u];
        const int64_t rows = job->first ? halved(job, frames) : frames;
        for (int64_t at = row * row_size; at < (row + 1) * row_size; at += job->channels)
            FOR_VECTORS(c, count, 0, job->channels,
                add_to(sums, 19 * job->channels + c, count, load(job->out, at + c, count, job->bf16));
            );
        const bool is_last = row + 1 == job->out_offsets[u + 1];
        for (int64_t i = 0, t = 2 * time - job->before; i < 2 + is_last; i++, t++) {
            if (t < 0 || t >= rows) continue;
            const void *grads[3] = {NULL, NULL, NULL};
            grads[i] = element(job->out, row * row_size, job->bf16);
            if (i == 0 && time > 0) grads[2] = element(job->out, (row - 1) * row_size, job->bf16);
            if (job->first) read_features(job, scratch, (const float *)job->x + start * job->bands, frames, t);
            if (job->first) row_gradients(job, sums, scratch, 0, grads, bands, true, job->bf16);
            else row_gradients(job, sums, NULL, start + t, grads, bands, false, job->bf16);
        }
    }
}

// With `sums` this is the backward pass.
EXPORT int separable_subsampling(const void *x, const float *first, const float *depthwise, void *out, void *x_grad,
                                 float *sums, const int64_t *offsets, const int64_t *out_offsets, int64_t utterances,
                                 int64_t bands, int64_t channels, int64_t before, int64_t parts, int64_t bf16) {
    const Job job = {x, first, depthwise, out, offsets, out_offsets, utterances, bands, channels, before, bf16,
                     x_grad, sums, parts};
    if (sums) return run_tasks(gradient_task, &job, parts, 3 * (bands + 4) * sizeof(float));
    const size_t scratch = first ? 3 * halved(&job, bands) * channels * sizeof(float) : 0;
    return run_tasks(separable_task, &job, ceil_div(out_offsets[utterances], TASK_ROWS), scratch);
}
