// The two passes of a cross-entropy over rows of logits, of which only the first `real` columns count.
#include <math.h>

#include "tasks.h"
#include "vector.h"

typedef struct {
    void *logits;
    float *totals;           // each row's log-sum-exp
    const int64_t *targets;  // only for the gradient; a target outside the real columns is ignored
    int64_t rows, width, real, task_rows;
    bool bf16;
} Job;

INLINE float log_sum_exp(const Job job, int64_t start, const bool bf16) {
    vec top = splat(-INFINITY);
    FOR_VECTORS(at, count, start, start + job.real,
        top = larger(top, first_lanes(count, load(job.logits, at, count, bf16), -INFINITY));
    );
    const float shift = largest_of(top);
    double total = 0;  // summed by segments, since one long sum in fp32 would lose the small terms
    for (int64_t first = start; first < start + job.real; first += 64 * LANES) {
        vec sum = splat(0);
        FOR_VECTORS(at, count, first, min64(first + 64 * LANES, start + job.real),
            __builtin_prefetch(element(job.logits, at + job.width, bf16), 0, 2);  // while the arithmetic sets the pace
            sum += first_lanes(count, softmax_term(load(job.logits, at, count, bf16) - shift, false), 0);
        );
        total += sum_of(sum);
    }
    return shift + log(total);
}

INLINE void to_gradient(const Job job, int64_t start, float total, int64_t target, const bool bf16) {
    const int32_t marked = target >= 0 && target < job.real ? target : -1;
    FOR_VECTORS(at, count, 0, job.real,
        vec share = softmax_term(load(job.logits, start + at, count, bf16) - total, false);
        share = choose((ivec)lane_numbers() + (int32_t)at == marked, share - 1.0f, share);
        store(job.logits, start + at, count, bf16, share);
    );
    FOR_VECTORS(at, count, start + job.real, start + job.width, store(job.logits, at, count, bf16, splat(0)););
}

static void softmax_task(const void *context, int64_t index, void *scratch) {
    (void)scratch;
    const Job job = *(const Job *)context;
    for (int64_t row = index * job.task_rows; row < min64(job.rows, (index + 1) * job.task_rows); row++) {
        const int64_t start = row * job.width;
        if (!job.targets) job.totals[row] = job.bf16 ? log_sum_exp(job, start, true) : log_sum_exp(job, start, false);
        else if (job.bf16) to_gradient(job, start, job.totals[row], job.targets[row], true);
        else to_gradient(job, start, job.totals[row], job.targets[row], false);
    }
}

// Without `targets` this writes the totals. With them it turns the logits into their gradient.
EXPORT int softmax_rows(void *logits, float *totals, const int64_t *targets, int64_t rows, int64_t width,
                        int64_t real, int64_t bf16) {
    Job job = {logits, totals, targets, rows, width, real, ceil_div(1 << 15, width), bf16};
    return run_tasks(softmax_task, &job, ceil_div(rows, job.task_rows), 0);
}
