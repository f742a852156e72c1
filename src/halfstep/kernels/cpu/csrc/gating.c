// A feed-forward layer's activation, times a factor if it is gated: out = activation(x) * factor.
#include "activation.h"
#include "tasks.h"

enum { GELU, GELU_TANH, RELU, SQUARED_RELU, SILU };
enum { TASK_VALUES = 1 << 14, GLU_ROWS = 32 };

typedef struct {
    const void *x, *factor;
    void *out;  // in the backward pass its gradient, which is only read
    void *x_grad, *factor_grad;
    int64_t count, curve;
    bool bf16;
} Job;

// It saturates early on both sides, so that no product with it is a slow denormal number.
INLINE vec sigmoid(vec x) { return choose(x < -40.0f, splat(0), 1.0f / sigmoid_denominator(x)); }

INLINE vec curve_at(vec x, const int curve, vec *slope) {
    const vec positive = rectified(x);
    if (curve == GELU) return *slope = gelu_slope(x), gelu(x);
    if (curve == RELU) return *slope = choose(x > 0.0f, splat(1), splat(0)), positive;
    if (curve == SQUARED_RELU) return *slope = 2.0f * positive, positive * positive;
    // The others are x sigmoid(u), since (1 + tanh(u / 2)) / 2 is sigmoid(u).
    const float linear = curve == SILU ? 1 : 1.5957691216f, cubic = curve == SILU ? 0 : 0.0713548163f;
    const vec share = sigmoid(x * (linear + cubic * x * x));
    *slope = share + x * share * (1.0f - share) * (linear + 3 * cubic * x * x);
    return x * share;
}

INLINE void apply(const Job job, int64_t index, const int curve, const bool backward, const bool bf16) {
    FOR_VECTORS(at, count, index * TASK_VALUES, min64(job.count, (index + 1) * TASK_VALUES),
        vec slope, value = curve_at(load(job.x, at, count, bf16), curve, &slope);
        vec factor = job.factor ? load(job.factor, at, count, bf16) : splat(1);
        if (backward) {
            vec grad = load(job.out, at, count, bf16);
            store(job.x_grad, at, count, bf16, grad * factor * slope);
            if (job.factor) store(job.factor_grad, at, count, bf16, grad * value);
        } else {
            store(job.out, at, count, bf16, value * factor);
        }
    );
}

static void gating_task(const void *context, int64_t index, void *scratch) {
    (void)scratch;
    const Job job = *(const Job *)context;
#define PASS(curve, bf16) (job.x_grad ? apply(job, index, curve, true, bf16) : apply(job, index, curve, false, bf16))
#define CASE(curve) case curve: return job.bf16 ? PASS(curve, true) : PASS(curve, false)
    switch (job.curve) { CASE(GELU); CASE(GELU_TANH); CASE(RELU); CASE(SQUARED_RELU); CASE(SILU); }
#undef CASE
#undef PASS
}

// With `x_grad` this is the backward pass.
EXPORT int gate(const void *x, const void *factor, void *out, void *x_grad, void *factor_grad, int64_t count,
                int64_t curve, int64_t bf16) {
    Job job = {x, factor, out, x_grad, factor_grad, count, curve, bf16};
    return run_tasks(gating_task, &job, ceil_div(count, TASK_VALUES), 0);
}

typedef struct { const void *x; void *out, *x_grad; int64_t rows, width; bool bf16; } GluJob;

INLINE void apply_glu(const GluJob job, int64_t index, const bool bf16) {
    for (int64_t row = index * GLU_ROWS; row < min64(job.rows, (index + 1) * GLU_ROWS); row++)
        FOR_VECTORS(column, count, 0, job.width,
            const int64_t at = row * job.width + column, value_at = at + row * job.width, gate_at = value_at + job.width;
            const vec values = load(job.x, value_at, count, bf16);
            const vec denominator = sigmoid_denominator(load(job.x, gate_at, count, bf16));
            if (job.x_grad) {
                const vec share = 1.0f / denominator, grad = load(job.out, at, count, bf16) * share;
                store(job.x_grad, value_at, count, bf16, grad);
                store(job.x_grad, gate_at, count, bf16, grad * values * (1.0f - share));
            } else {
                store(job.out, at, count, bf16, values / denominator);
            }
        );
}

static void glu_task(const void *context, int64_t index, void *scratch) {
    (void)scratch;
    const GluJob *job = context;
    job->bf16 ? apply_glu(*job, index, true) : apply_glu(*job, index, false);
}

// The first half of each row, times the sigmoid of its second half. With `x_grad` this is the backward pass.
EXPORT int glu(const void *x, void *out, void *x_grad, int64_t rows, int64_t width, int64_t bf16) {
    GluJob job = {x, out, x_grad, rows, width, bf16};
    return run_tasks(glu_task, &job, ceil_div(rows, GLU_ROWS), 0);
}
