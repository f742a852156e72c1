// The residual connection and norm between two sublayers of a Transformer or Conformer, in one pass:
//     sum = stream + gain * dropout(branch + branch_bias);  normed = layer_norm(sum)
// The stream and the sum are fp32. Without a branch, the sum is the stream.
// Without a bias this is RMSNorm, which does not subtract the mean. Without a weight there is no norm.
#include <math.h>

#include "dropout.h"
#include "tasks.h"

enum { TASK_ROWS = 64 };

typedef struct {
    const float *stream;
    const void *branch;
    const float *branch_bias, *weight, *bias;
    float *sum, *statistics;  // [rows, 2]: the mean, and one over the deviation
    void *normed;
    int64_t rows, width;
    float gain, eps;
    Dropout dropout;
    bool branch_bf16, normed_bf16;
} Job;

static void forward_task(const void *context, int64_t index, void *scratch) {
    (void)scratch;
    const Job job = *(const Job *)context;
    const float *sum = job.branch ? job.sum : job.stream;
    for (int64_t t = index * TASK_ROWS; t < min64(job.rows, (index + 1) * TASK_ROWS); t++) {
        const int64_t row = t * job.width;
        const uint32_t key = row_key(job.dropout, t);
        vec total = splat(0), squares = splat(0);
        FOR_VECTORS(c, count, 0, job.width,
            vec value = load(job.stream, row + c, count, false);
            if (job.branch) {
                vec branch = load(job.branch, row + c, count, job.branch_bf16);
                if (job.branch_bias) branch += load(job.branch_bias, c, count, false);
                value += job.gain * drop(branch, job.dropout, key, c);
                store(job.sum, row + c, count, false, value);
            }
            total += value;
        );
        if (!job.weight) continue;
        const float mean = job.bias ? sum_of(total) / job.width : 0;
        FOR_VECTORS(c, count, 0, job.width,
            vec centred = first_lanes(count, load(sum, row + c, count, false) - mean, 0);
            // A row can fill a page, and the CPU does not prefetch across pages.
            __builtin_prefetch(job.stream + row + job.width + c, 0, 2);
            __builtin_prefetch(element(job.normed, row + job.width + c, job.normed_bf16), 1, 2);
            squares += centred * centred;
        );
        const float scale = 1 / sqrtf(sum_of(squares) / job.width + job.eps);
        job.statistics[2 * t] = mean, job.statistics[2 * t + 1] = scale;
        FOR_VECTORS(c, count, 0, job.width,
            vec unit = (load(sum, row + c, count, false) - mean) * scale;
            vec normed = unit * load(job.weight, c, count, false);
            if (job.branch) {
                __builtin_prefetch(element(job.branch, row + job.width + c, job.branch_bf16), 0, 2);
                __builtin_prefetch(job.sum + row + job.width + c, 1, 2);
            }
            if (job.bias) normed += load(job.bias, c, count, false);
            store(job.normed, row + c, count, job.normed_bf16, normed);
        );
    }
}

EXPORT int add_and_norm(const float *stream, const void *branch, const float *branch_bias, const float *weight,
                        const float *bias, float *sum, float *statistics, void *normed, int64_t rows, int64_t width,
                        double eps, double gain, double dropout, int64_t seed,
                        int64_t branch_bf16, int64_t normed_bf16) {
    Job job = {stream, branch, branch_bias, weight, bias, sum, statistics, normed, rows, width, gain, eps,
               make_dropout(dropout, seed), branch_bf16, normed_bf16};
    return run_tasks(forward_task, &job, ceil_div(rows, TASK_ROWS), 0);
}

typedef struct {
    const float *sum_grad;  // NULL if the sum went nowhere else
    const void *normed_grad;
    const float *sum, *statistics, *weight;
    float *stream_grad;
    void *branch_grad;
    float *column_grads;  // [parts, 3, width], for the weight, the bias and the branch's bias
    int64_t rows, width, parts;
    float gain;
    Dropout dropout;
    bool branch_bf16, normed_bf16, is_centred;
} BackwardJob;

INLINE void pass_to_branch(const BackwardJob job, vec grad, float *columns, uint32_t key, int64_t row, int64_t c, int count) {
    grad = job.gain * drop(grad, job.dropout, key, c);
    store(job.branch_grad, row + c, count, job.branch_bf16, grad);
    add_to(columns, 2 * job.width + c, count, grad);
}

static void backward_task(const void *context, int64_t part, void *scratch) {
    (void)scratch;
    const BackwardJob job = *(const BackwardJob *)context;
    float *columns = job.column_grads + part * 3 * job.width;
    memset(columns, 0, 3 * job.width * sizeof(float));
    for (int64_t t = job.rows * part / job.parts; t < job.rows * (part + 1) / job.parts; t++) {
        const int64_t row = t * job.width;
        const uint32_t key = row_key(job.dropout, t);
        if (!job.weight) {
            FOR_VECTORS(c, count, 0, job.width, pass_to_branch(job, load(job.sum_grad, row + c, count, false), columns, key, row, c, count););
            continue;
        }
        const float mean = job.statistics[2 * t], scale = job.statistics[2 * t + 1];
        vec total = splat(0), along_unit = splat(0);
        FOR_VECTORS(c, count, 0, job.width,
            vec grad = load(job.normed_grad, row + c, count, job.normed_bf16);
            vec unit = (load(job.sum, row + c, count, false) - mean) * scale;
            add_to(columns, c, count, grad * unit);
            add_to(columns, job.width + c, count, grad);
            grad *= load(job.weight, c, count, false);
            total += grad;
            along_unit += grad * unit;
        );
        const float mean_grad = job.is_centred ? sum_of(total) / job.width : 0;
        const float slope = sum_of(along_unit) / job.width;
        FOR_VECTORS(c, count, 0, job.width,
            vec grad = load(job.normed_grad, row + c, count, job.normed_bf16) * load(job.weight, c, count, false);
            grad = (grad - mean_grad - (load(job.sum, row + c, count, false) - mean) * (scale * slope)) * scale;
            if (job.sum_grad) grad += load(job.sum_grad, row + c, count, false);
            store(job.stream_grad, row + c, count, false, grad);
            if (job.branch_grad) pass_to_branch(job, grad, columns, key, row, c, count);
        );
    }
}

EXPORT int add_and_norm_backward(const float *sum_grad, const void *normed_grad, const float *sum,
                                 const float *statistics, const float *weight,
                                 float *stream_grad, void *branch_grad, float *column_grads,
                                 int64_t rows, int64_t width, int64_t parts, double gain, double dropout, int64_t seed,
                                 int64_t branch_bf16, int64_t normed_bf16, int64_t is_centred) {
    BackwardJob job = {sum_grad, normed_grad, sum, statistics, weight, stream_grad, branch_grad, allocate_floats(parts * 3 * width),
                       rows, width, parts, gain, make_dropout(dropout, seed), branch_bf16, normed_bf16, is_centred};
    const int failed = !job.column_grads || run_tasks(backward_task, &job, parts, 0);
    if (!failed) sum_parts(column_grads, job.column_grads, parts, 3 * width);
    free(job.column_grads);
    return failed;
}
