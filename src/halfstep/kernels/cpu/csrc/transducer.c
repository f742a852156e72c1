// All of a transducer's joint and loss but the matmuls. kernels/transducer.py describes the cells and the tiles.
#include <math.h>

#include "dropout.h"
#include "tasks.h"

// The joint's hidden layer: dropout(activation(frame + prediction)), and its gradient.

enum { RELU, SIGMOID, TANH };
enum { JOINT_CELLS = 64, JOINT_COLUMNS = 64 };  // of a task in the forward and in the backward pass

typedef struct {
    const void *frames, *predictions;
    const int64_t *rows;  // [cells, 2]: each cell's frame and prediction
    void *hidden;         // or its gradient
    float *frame_grad, *prediction_grad;
    int64_t cells, width, activation;
    Dropout dropout;
    bool bf16;
} JointJob;

INLINE vec joint_activation(const JointJob job, const int64_t *rows, int64_t at, int count) {
    const vec x = load(job.frames, rows[0] * job.width + at, count, job.bf16)
                + load(job.predictions, rows[1] * job.width + at, count, job.bf16);
    if (job.activation == RELU) return rectified(x);
    const float gain = job.activation == TANH ? 2 : 1;  // tanh x = 2 sigmoid 2x - 1
    const vec power = x * -gain;
    return gain / (1.0f + exponential(choose(power > 40.0f, splat(40), power))) - (gain - 1);
}

// The mask depends on the cell and not on its tile, which differs between the two passes.
INLINE uint32_t cell_key(Dropout dropout, const int64_t *rows) { return row_key(dropout, rows[0] << 32 | rows[1]); }

static void hidden_task(const void *context, int64_t index, void *scratch) {
    (void)scratch;
    const JointJob job = *(const JointJob *)context;
    for (int64_t cell = index * JOINT_CELLS; cell < min64(job.cells, (index + 1) * JOINT_CELLS); cell++) {
        const int64_t rows[2] = {job.rows[2 * cell], job.rows[2 * cell + 1]};
        const uint32_t key = cell_key(job.dropout, rows);
        FOR_VECTORS(at, count, 0, job.width,
            const vec y = drop(joint_activation(job, rows, at, count), job.dropout, key, at);
            store(job.hidden, cell * job.width + at, count, job.bf16, y);
        );
    }
}

// Many cells add to the same rows, so a task takes some columns through all the cells.
static void hidden_gradient_task(const void *context, int64_t index, void *scratch) {
    (void)scratch;
    const JointJob job = *(const JointJob *)context;
    const int64_t first = index * JOINT_COLUMNS, last = min64(job.width, first + JOINT_COLUMNS);
    for (int64_t cell = 0; cell < job.cells; cell++) {
        const int64_t rows[2] = {job.rows[2 * cell], job.rows[2 * cell + 1]};
        const uint32_t key = cell_key(job.dropout, rows);
        FOR_VECTORS(at, count, first, last,
            __builtin_prefetch((const char *)job.hidden + ((cell + 8) * job.width + at) * (job.bf16 ? 2 : 4));
            const vec y = joint_activation(job, rows, at, count);
            const vec slope = job.activation == RELU ? choose(y > 0.0f, splat(1), splat(0))
                            : job.activation == TANH ? 1.0f - y * y : y * (1.0f - y);
            const vec grad = drop(load(job.hidden, cell * job.width + at, count, job.bf16) * slope, job.dropout, key, at);
            add_to(job.frame_grad, rows[0] * job.width + at, count, grad);
            add_to(job.prediction_grad, rows[1] * job.width + at, count, grad);
        );
    }
}

// Without the two gradients this writes `hidden`. With them it reads the gradient of `hidden` and adds to them.
EXPORT int joint_hidden(const void *frames, const void *predictions, const int64_t *rows, void *hidden,
                        float *frame_grad, float *prediction_grad, int64_t cells, int64_t width, int64_t activation,
                        double rate, int64_t seed, int64_t bf16) {
    JointJob job = {frames, predictions, rows, hidden, frame_grad, prediction_grad, cells, width, activation,
                    make_dropout(rate, seed), bf16};
    if (frame_grad) return run_tasks(hidden_gradient_task, &job, ceil_div(width, JOINT_COLUMNS), 0);
    return run_tasks(hidden_task, &job, ceil_div(cells, JOINT_CELLS), 0);
}

// A cell's two softmaxes: over the tokens and blank, and over the durations.

typedef struct {
    void *logits;
    const int64_t *labels;
    float *scores;  // [cells, 2 + durations]: the log-probabilities, or their occupancy
    const float *scales;
    float *sums;
    int64_t cells, width, durations, task_cells;
    float fastemit, clamp;
    bool bf16;
} SoftmaxJob;

typedef struct { float top; double sum; } Softmax;

// Fills `powers` with e^(logit - top). Those below e^-40 become zero, so that no product becomes denormal.
INLINE Softmax exponentiate(const SoftmaxJob job, int64_t start, int64_t size, float *powers) {
    vec tops = splat(-INFINITY);
    FOR_VECTORS(at, count, start, start + size,
        tops = larger(tops, first_lanes(count, load(job.logits, at, count, job.bf16), -INFINITY));
    );
    Softmax softmax = {largest_of(tops), 0};
    for (int64_t first = 0; first < size; first += 64 * LANES) {  // one long sum in fp32 would lose small terms
        vec sum = splat(0);
        FOR_VECTORS(at, count, first, min64(first + 64 * LANES, size),
            const vec below = load(job.logits, start + at, count, job.bf16) - softmax.top;
            const vec power = first_lanes(count, choose(below < -40.0f, splat(0), exponential(below)), 0);
            store(powers, at, LANES, false, power);
            sum += power;
        );
        softmax.sum += sum_of(sum);
    }
    return softmax;
}

INLINE float log_probability(const SoftmaxJob job, int64_t index, Softmax softmax) {
    return load(job.logits, index, 1, job.bf16)[0] - softmax.top - logf(softmax.sum);
}

static void scores_task(const void *context, int64_t index, void *scratch) {
    const SoftmaxJob job = *(const SoftmaxJob *)context;
    const int64_t classes = job.width - job.durations;
    for (int64_t cell = index * job.task_cells; cell < min64(job.cells, (index + 1) * job.task_cells); cell++) {
        const int64_t start = cell * job.width;
        float *scores = job.scores + cell * (2 + job.durations);
        const Softmax tokens = exponentiate(job, start, classes, scratch);
        scores[0] = log_probability(job, start + classes - 1, tokens);
        scores[1] = log_probability(job, start + job.labels[cell], tokens);
        const Softmax jumps = exponentiate(job, start + classes, job.durations, scratch);
        for (int64_t d = 0; d < job.durations; d++) scores[2 + d] = log_probability(job, start + classes + d, jumps);
    }
}

static void gradients_task(const void *context, int64_t index, void *scratch) {
    const SoftmaxJob job = *(const SoftmaxJob *)context;
    const int64_t classes = job.width - job.durations;
    float *powers = scratch, *sums = job.sums + index * job.width;
    for (int64_t cell = index * job.task_cells; cell < min64(job.cells, (index + 1) * job.task_cells); cell++) {
        const int64_t start = cell * job.width;
        const float *occupancy = job.scores + cell * (2 + job.durations), scale = job.scales[cell];
        const float blank = occupancy[0], label = occupancy[1] * (1 + job.fastemit);
        const float factor = (blank + label) / exponentiate(job, start, classes, powers).sum;
        const int32_t token = job.labels[cell];
        FOR_VECTORS(at, count, 0, classes,
            const ivec columns = (ivec)lane_numbers() + (int32_t)at;
            vec grad = load(powers, at, LANES, false) * factor - choose(columns == token, splat(label), splat(0))
                     - choose(columns == (int32_t)classes - 1, splat(blank), splat(0));
            grad = choose(grad > job.clamp, splat(job.clamp), larger(grad, splat(-job.clamp))) * scale;
            store(job.logits, start + at, count, job.bf16, grad);
            add_to(sums, at, count, grad);
        );
        if (!job.durations) continue;
        const float jump_factor = (blank + occupancy[1]) / exponentiate(job, start + classes, job.durations, powers).sum;
        FOR_VECTORS(at, count, 0, job.durations,
            const vec grad = (load(powers, at, LANES, false) * jump_factor - load(occupancy, 2 + at, count, false)) * scale;
            store(job.logits, start + classes + at, count, job.bf16, grad);
            add_to(sums, classes + at, count, grad);
        );
    }
}

EXPORT int transducer_scores(void *logits, const int64_t *labels, float *scores, int64_t cells, int64_t width,
                             int64_t durations, int64_t bf16) {
    SoftmaxJob job = {logits, labels, scores, NULL, NULL, cells, width, durations, JOINT_CELLS, .bf16 = bf16};
    return run_tasks(scores_task, &job, ceil_div(cells, job.task_cells), (width + LANES) * sizeof(float));
}

// Turns the logits into their gradients, and adds each task's to its row of `sums`.
EXPORT int transducer_gradients(void *logits, const int64_t *labels, float *occupancy, const float *scales,
                                float *sums, int64_t cells, int64_t width, int64_t durations, int64_t task_cells,
                                double fastemit, double clamp, int64_t bf16) {
    SoftmaxJob job = {logits, labels, occupancy, scales, sums, cells, width, durations, task_cells, fastemit, clamp, bf16};
    return run_tasks(gradients_task, &job, ceil_div(cells, task_cells), (width + LANES) * sizeof(float));
}

// The forward-backward algorithm, in double precision. Arc 2d + e of a cell emits e tokens, and has duration d.
// In an RNN-T, which has no durations, a blank moves one frame and a token none.

typedef struct {
    const float *scores;
    const int64_t *cell_offsets, *frame_offsets, *durations;
    float *losses, *occupancy;  // occupancy may be NULL
    int64_t duration_count, arcs;
} LatticeJob;

INLINE int64_t frames_moved(const LatticeJob job, int64_t arc) {
    return job.duration_count ? job.durations[arc / 2] : 1 - arc;
}

INLINE double arc_score(const LatticeJob job, int64_t cell, int64_t arc) {
    const float *scores = job.scores + cell * (2 + job.duration_count);
    return (double)scores[arc % 2] + (job.duration_count ? scores[2 + arc / 2] : 0);
}

// Returns the log of the sum of e^term, and replaces each term with its share of that sum.
static double log_sum_terms(double *terms, int64_t count) {
    double top = -1e300, sum = 0;
    for (int64_t i = 0; i < count; i++) top = terms[i] > top ? terms[i] : top;
    for (int64_t i = 0; i < count; i++) sum += terms[i] = terms[i] - top < -40 ? 0 : exp(terms[i] - top);
    if (sum == 0) return -INFINITY;
    for (int64_t i = 0; i < count; i++) terms[i] /= sum;
    return top + log(sum);
}

static void lattice_task(const void *context, int64_t utterance, void *scratch) {
    const LatticeJob job = *(const LatticeJob *)context;
    const int64_t first = job.cell_offsets[utterance], columns = 2 + job.duration_count;
    const int64_t frames = job.frame_offsets[utterance + 1] - job.frame_offsets[utterance];
    const int64_t width = (job.cell_offsets[utterance + 1] - first) / frames;
    double *terms = scratch, *totals = terms + job.arcs;  // the forward variables, and then the backward ones
    totals[0] = 0;
    for (int64_t t = 0; t <= frames; t++)
        for (int64_t u = t == 0; u < width; u++) {
            for (int64_t arc = 0; arc < job.arcs; arc++) {
                const int64_t moved = frames_moved(job, arc), emits = arc % 2, from = (t - moved) * width + u - emits;
                const bool exists = moved <= t && emits <= u && (moved || emits) && (t < frames || !emits);
                terms[arc] = exists ? totals[from] + arc_score(job, first + from, arc) : -INFINITY;
            }
            totals[t * width + u] = log_sum_terms(terms, job.arcs);
        }
    const double likelihood = totals[frames * width + width - 1];
    job.losses[utterance] = -likelihood;
    if (!job.occupancy) return;

    for (int64_t u = 0; u < width; u++) totals[frames * width + u] = u == width - 1 ? 0 : -INFINITY;
    for (int64_t t = frames - 1; t >= 0; t--)
        for (int64_t u = width - 1; u >= 0; u--) {
            const int64_t cell = t * width + u;
            for (int64_t arc = 0; arc < job.arcs; arc++) {
                const int64_t moved = frames_moved(job, arc), emits = arc % 2;
                const bool exists = t + moved + emits <= frames && u + emits < width && (moved || emits);
                terms[arc] = exists ? arc_score(job, first + cell, arc) + totals[cell + moved * width + emits] : -INFINITY;
            }
            const double after = log_sum_terms(terms, job.arcs), through = totals[cell] + after - likelihood;
            const double share = likelihood == -INFINITY || through < -40 ? 0 : exp(through);
            float *occupancy = job.occupancy + (first + cell) * columns;
            memset(occupancy, 0, columns * sizeof(float));
            for (int64_t arc = 0; arc < job.arcs; arc++) {
                occupancy[arc % 2] += share * terms[arc];
                if (job.duration_count) occupancy[2 + arc / 2] += share * terms[arc];
            }
            totals[cell] = after;
        }
}

EXPORT int transducer_lattice(const float *scores, const int64_t *cell_offsets, const int64_t *frame_offsets,
                              const int64_t *durations, float *losses, float *occupancy, int64_t utterances,
                              int64_t duration_count) {
    LatticeJob job = {scores, cell_offsets, frame_offsets, durations, losses, occupancy, duration_count,
                      2 * max64(duration_count, 1)};
    int64_t nodes = 0;  // the cells, and one more frame, on which the paths end
    for (int64_t n = 0; n < utterances; n++) {
        const int64_t cells = cell_offsets[n + 1] - cell_offsets[n];
        nodes = max64(nodes, cells + cells / (frame_offsets[n + 1] - frame_offsets[n]));
    }
    return run_tasks(lattice_task, &job, utterances, (job.arcs + nodes) * sizeof(double));
}
