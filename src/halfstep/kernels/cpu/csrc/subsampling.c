// A Conformer's first two layers, each a 3x3 convolution at a stride of 2 and ReLU, on packed features.
//
// The hidden image between them is never stored. A tile of 4x4 outputs needs 9x9 hidden values, which are
// computed where they are used. Along each axis the second layer's middle tap sees only the odd values and its
// outer taps only the even ones, where Winograd's F(4, 2) gives four outputs from five products instead of eight.
// So a tile takes 81 products of a row with a [channels, channels] matrix, not 144.
//
// That magnifies the factors' rounding errors 4.6 times, which is too much for bf16. There a tile has 3x3 outputs and
// takes 49 products instead of 81, which magnifies them 1.4 times.
#include <math.h>

#include "matmul.h"
#include "tasks.h"

enum {
    MOST_OUTPUTS = 4,
    MOST = 2 * MOST_OUTPUTS + 1,
    TAPS = 9,
    TASK_TILES = 6,
    CHUNK_TASKS = 21,  // the tiles of so many tasks go through all stages together, while they are in the cache
};

// The sizes of a tile, wherever `in_pairs` says whether the products are in bf16.
#define OUTPUTS (MOST_OUTPUTS - in_pairs)
#define SIDE (2 * OUTPUTS + 1)
#define GROUPS (SIDE + (OUTPUTS + 1) * (OUTPUTS + 2))

// Along one axis, outputs = FROM_POINTS ((FROM_TAPS taps) * (TO_POINTS hidden)). The even points evaluate
// polynomials at 0, 1, -1, in fp32 also 2, and infinity; the odd ones are the hidden values themselves.
typedef float Transform[2][MOST][MOST];
static const Transform TO_POINTS = {
    {{2, 0, -1, 0, -2, 0, 1}, {[1] = 1}, {0, 0, -2, 0, -1, 0, 1}, {[3] = 1}, {0, 0, 2, 0, -3, 0, 1}, {[5] = 1},
     {0, 0, -1, 0, 0, 0, 1}, {[7] = 1}, {0, 0, 2, 0, -1, 0, -2, 0, 1}},
    {{1, 0, 0, 0, -1}, {[1] = 1}, {0, 0, 1, 0, 1}, {[3] = 1}, {0, 0, -1, 0, 1}, {[5] = 1}, {0, 0, -1, 0, 0, 0, 1}},
};
static const Transform FROM_TAPS = {
    {{1. / 2}, {0, 1}, {-1. / 2, 0, -1. / 2}, {0, 1}, {-1. / 6, 0, 1. / 6}, {0, 1}, {1. / 6, 0, 1. / 3}, {0, 1}, {0, 0, 1}},
    {{1}, {0, 1}, {1. / 2, 0, 1. / 2}, {0, 1}, {1. / 2, 0, -1. / 2}, {0, 1}, {0, 0, 1}},
};
static const Transform FROM_POINTS = {
    {{1, 1, 1, 0, 1, 0, 1}, {0, 0, 1, 1, -1, 0, 2}, {0, 0, 1, 0, 1, 1, 4}, {0, 0, 1, 0, -1, 0, 8, 1, 1}},
    {{1, 1, 1, 0, 1}, {0, 0, 1, 1, -1}, {0, 0, 1, 0, 1, 1, 1}},
};

// to = matrix from, or its transpose. Once this is unrolled, the zeros cost nothing.
INLINE void apply(vec *to, const int outputs, const vec *from, const int inputs, const float matrix[MOST][MOST],
                  const bool transposed) {
    UNROLL for (int i = 0; i < outputs; i++) {
        to[i] = splat(-0.0f);
        UNROLL for (int j = 0; j < inputs; j++) {
            const float factor = transposed ? matrix[j][i] : matrix[i][j];
            if (factor != 0) to[i] += factor * from[j];
        }
    }
}

// The same along time, for each column of a tile's points. The rows of a bf16 result are as far apart as in fp32.
INLINE void apply_down(float *to, const bool bf16, const int outputs, const float *from, const int inputs, int64_t pitch,
                       const Transform transform, const bool transposed, const bool in_pairs) {
    for (int64_t row = 0; row < SIDE * pitch; row += pitch)
        for (int64_t c = 0; c < pitch; c += LANES) {
            vec before[MOST], after[MOST];
            UNROLL for (int i = 0; i < inputs; i++) before[i] = load(from + i * SIDE * pitch + row, c, LANES, false);
            apply(after, outputs, before, inputs, transform[in_pairs], transposed);
            UNROLL for (int i = 0; i < outputs; i++) store(to + i * SIDE * pitch + row, c, LANES, bf16, after[i]);
        }
}

// Points that meet the same matrix: those of an odd row or column share the middle tap.
typedef struct { int64_t first, step, count; } Group;

static Group group_at(int64_t n, bool in_pairs) {
    const int64_t evens = OUTPUTS + 1;
    if (n < SIDE) return (Group){n * SIDE + 1, 2, OUTPUTS};
    if (n < SIDE + evens) return (Group){SIDE + 2 * (n - SIDE), 2 * SIDE, OUTPUTS};
    n -= SIDE + evens;
    return (Group){n / evens * 2 * SIDE + n % evens * 2, 0, 1};
}

static float share_of_tap(int64_t group, int64_t tap, bool in_pairs) {
    const int64_t point = group_at(group, in_pairs).first;
    return FROM_TAPS[in_pairs][point / SIDE][tap / 3] * FROM_TAPS[in_pairs][point % SIDE][tap % 3];
}

// A tile's output frames of an utterance, from its `time` on.
typedef struct { int64_t x_start, x_frames, time, out_start; } Span;

typedef struct {
    const float *x;      // [frames, bands]
    const float *first;  // [TAPS + 1, channels]: the first layer's weight, then its bias
    const float *second;  // [TAPS, in, out]; in the backward pass [TAPS, out, in]
    const float *bias;
    void *out;              // [frames / 4, bands / 4, channels]
    const void *out_grad;   // from here on, backward only
    float *small_grads;     // [CHUNK_TASKS, TAPS + 2, channels] of zeros: of `first`, then of `bias`
    float *second_grad;
    const Span *spans;
    int64_t bands, channels, before;  // `before` zeros pad each axis, and one follows it
    int64_t pitch;                    // the channels, in whole vectors
    bool bf16;                        // the type of the output and of its gradient
    bool in_pairs;
    float *panels, *group_grads, *hidden, *products;
    int64_t first_tile, tiles;  // of the chunk
} Job;

INLINE int64_t halved(const Job *job, int64_t size) { return (size + job->before) / 2; }
INLINE int64_t tiles_across(const Job *job, bool in_pairs) { return ceil_div(halved(job, halved(job, job->bands)), OUTPUTS); }
INLINE int64_t tile_floats(const Job *job, bool in_pairs) { return SIDE * SIDE * job->pitch; }

typedef struct {
    float x[2 * MOST + 1][2 * MOST + 1];
    float floor[MOST][MOST];   // minus infinity where the hidden image is padding, which ReLU makes zero
    int64_t out, out_step;     // where the outputs lie
    int64_t times, bands;      // how many of them there are
} Place;

INLINE void locate(const Job *job, int64_t tile, Place *place, const bool in_pairs) {
    const int64_t number = job->first_tile + tile, band = number % tiles_across(job, in_pairs) * OUTPUTS;
    const Span span = job->spans[number / tiles_across(job, in_pairs)];
    const int64_t times = halved(job, span.x_frames), bands = halved(job, job->bands);
    const int64_t top = 2 * span.time - job->before, left = 2 * band - job->before;
    for (int64_t i = 0, t = 2 * top - job->before; i <= 2 * SIDE; i++, t++)
        for (int64_t j = 0, f = 2 * left - job->before; j <= 2 * SIDE; j++, f++) {
            const bool is_real = t >= 0 && t < span.x_frames && f >= 0 && f < job->bands;
            place->x[i][j] = is_real ? job->x[(span.x_start + t) * job->bands + f] : 0;
        }
    for (int64_t i = 0, t = top; i < SIDE; i++, t++)
        for (int64_t j = 0, f = left; j < SIDE; j++, f++)
            place->floor[i][j] = t >= 0 && t < times && f >= 0 && f < bands ? 0 : -INFINITY;
    place->out_step = halved(job, bands) * job->channels;
    place->out = (span.out_start + span.time) * place->out_step + band * job->channels;
    place->times = min64(OUTPUTS, halved(job, times) - span.time);
    place->bands = min64(OUTPUTS, halved(job, bands) - band);
}

// Row `i` of the first layer, before its ReLU.
INLINE void first_layer(const Job *job, const Place *place, int64_t i, int64_t c, int count, vec sums[MOST], const bool in_pairs) {
    const vec bias = load(job->first, TAPS * job->channels + c, count, false);
    UNROLL for (int j = 0; j < SIDE; j++) sums[j] = bias + place->floor[i][j];
    for (int row = 0; row < 3; row++)
        UNROLL for (int tap = 0; tap < 3; tap++) {
            const vec weight = load(job->first, (3 * row + tap) * job->channels + c, count, false);
            UNROLL for (int j = 0; j < SIDE; j++)
                sums[j] = add_product(sums[j], weight, splat(place->x[2 * i + row][2 * j + tap]));
        }
}

// In these four, `rows` holds a tile between the transforms along its two axes.

INLINE void hidden_to_points(const Job job, const Place *place, float *points, float *rows, const bool in_pairs) {
    for (int64_t i = 0; i < SIDE; i++)
        FOR_VECTORS(c, count, 0, job.channels,
            vec hidden[MOST], mixed[MOST];
            first_layer(&job, place, i, c, count, hidden, in_pairs);
            UNROLL for (int j = 0; j < SIDE; j++) hidden[j] = rectified(hidden[j]);
            apply(mixed, SIDE, hidden, SIDE, TO_POINTS[in_pairs], false);
            UNROLL for (int j = 0; j < SIDE; j++) store(rows, (i * SIDE + j) * job.pitch + c, LANES, false, mixed[j]);
        );
    apply_down(points, in_pairs, SIDE, rows, SIDE, job.pitch, TO_POINTS, false, in_pairs);
}

INLINE void points_to_first_grads(const Job job, const Place *place, const float *points, float *rows, float *grads,
                                  const bool in_pairs) {
    apply_down(rows, false, SIDE, points, SIDE, job.pitch, TO_POINTS, true, in_pairs);
    for (int64_t i = 0; i < SIDE; i++)
        FOR_VECTORS(c, count, 0, job.channels,
            vec mixed[MOST], grad[MOST], hidden[MOST], total = splat(0);
            first_layer(&job, place, i, c, count, hidden, in_pairs);
            UNROLL for (int j = 0; j < SIDE; j++) mixed[j] = load(rows, (i * SIDE + j) * job.pitch + c, LANES, false);
            apply(grad, SIDE, mixed, SIDE, TO_POINTS[in_pairs], true);
            UNROLL for (int j = 0; j < SIDE; j++) total += grad[j] = choose(hidden[j] <= 0.0f, splat(0), grad[j]);
            add_to(grads, TAPS * job.channels + c, count, total);
            for (int row = 0; row < 3; row++) {
                vec sums[3] = {0};
                UNROLL for (int j = 0; j < SIDE; j++) UNROLL for (int tap = 0; tap < 3; tap++)
                    sums[tap] = add_product(sums[tap], grad[j], splat(place->x[2 * i + row][2 * j + tap]));
                UNROLL for (int tap = 0; tap < 3; tap++)
                    add_to(grads, (3 * row + tap) * job.channels + c, count, sums[tap]);
            }
        );
}

INLINE void points_to_out(const Job job, const Place *place, const float *points, float *rows, const bool in_pairs) {
    apply_down(rows, false, OUTPUTS, points, SIDE, job.pitch, FROM_POINTS, false, in_pairs);
    for (int64_t i = 0; i < place->times; i++)
        FOR_VECTORS(c, count, 0, job.channels,
            vec mixed[MOST], out[MOST], bias = load(job.bias, c, count, false);
            UNROLL for (int j = 0; j < SIDE; j++) mixed[j] = load(rows, (i * SIDE + j) * job.pitch + c, LANES, false);
            apply(out, OUTPUTS, mixed, SIDE, FROM_POINTS[in_pairs], false);
            UNROLL for (int j = 0; j < OUTPUTS; j++) {
                const int64_t at = place->out + i * place->out_step + j * job.channels + c;
                if (j < place->bands) store(job.out, at, count, job.bf16, rectified(out[j] + bias));
            }
        );
}

INLINE void out_grad_to_points(const Job job, const Place *place, float *points, float *rows, float *bias_grad,
                               const bool in_pairs) {
    for (int64_t i = 0; i < OUTPUTS; i++)
        FOR_VECTORS(c, count, 0, job.channels,
            vec grad[MOST_OUTPUTS] = {0}, mixed[MOST], total = splat(0);
            UNROLL for (int j = 0; j < OUTPUTS; j++) {
                const int64_t at = place->out + i * place->out_step + j * job.channels + c;
                if (i >= place->times || j >= place->bands) continue;
                const ivec is_off = load(job.out, at, count, job.bf16) <= 0.0f;
                total += grad[j] = choose(is_off, splat(0), load(job.out_grad, at, count, job.bf16));
            }
            add_to(bias_grad, c, count, total);
            apply(mixed, SIDE, grad, OUTPUTS, FROM_POINTS[in_pairs], true);
            UNROLL for (int j = 0; j < SIDE; j++) store(rows, (i * SIDE + j) * job.pitch + c, LANES, false, mixed[j]);
        );
    apply_down(points, in_pairs, SIDE, rows, OUTPUTS, job.pitch, FROM_POINTS, true, in_pairs);
}

INLINE void transform_tiles(const Job *job, int64_t task, float *rows, const bool is_opening, const bool in_pairs) {
    float *grads = job->small_grads + task * (TAPS + 2) * job->channels;
    for (int64_t tile = task * TASK_TILES; tile < min64(job->tiles, (task + 1) * TASK_TILES); tile++) {
        float *hidden = job->hidden + tile * tile_floats(job, in_pairs), *products = job->products + tile * tile_floats(job, in_pairs);
        Place place;
        locate(job, tile, &place, in_pairs);
        if (is_opening) {
            hidden_to_points(*job, &place, hidden, rows, in_pairs);
            if (job->out_grad) out_grad_to_points(*job, &place, products, rows, grads + (TAPS + 1) * job->channels, in_pairs);
        } else if (job->out_grad) points_to_first_grads(*job, &place, hidden, rows, grads, in_pairs);
        else points_to_out(*job, &place, products, rows, in_pairs);
    }
}

static void opening_task(const void *context, int64_t index, void *scratch) {
    const Job *job = context;
    job->in_pairs ? transform_tiles(job, index, scratch, true, true) : transform_tiles(job, index, scratch, true, false);
}

// In the backward pass, the hidden points make way for their gradients.
static void product_task(const void *context, int64_t index, void *scratch) {
    const Job *job = context;
    const bool in_pairs = job->in_pairs;
    const Group group = group_at(index, in_pairs);
    const int64_t size = job->channels;
    float *panels = job->panels + index * panel_floats(size, size);
    for (int64_t n = 0, at = group.first * job->pitch; n < group.count; n++, at += group.step * job->pitch) {
        const Strided hidden = {job->hidden + at, tile_floats(job, in_pairs)}, products = {job->products + at, hidden.step};
        if (job->out_grad) {
            add_correlation(job->group_grads + index * size * size, products, hidden, job->tiles, size, size, in_pairs, scratch);
            multiply_panels(hidden, products, panels, job->tiles, size, size, in_pairs);
        } else {
            multiply_panels(products, hidden, panels, job->tiles, size, size, in_pairs);
        }
    }
}

static void closing_task(const void *context, int64_t index, void *scratch) {
    const Job *job = context;
    job->in_pairs ? transform_tiles(job, index, scratch, false, true) : transform_tiles(job, index, scratch, false, false);
}

static void add_share(float *to, const float *from, float share, int64_t size) {
    if (share != 0) FOR_VECTORS(i, count, 0, size, add_to(to, i, count, share * load(from, i, count, false)););
}

static void weight_task(const void *context, int64_t group, void *scratch) {
    const Job *job = context;
    const int64_t size = job->channels, area = size * size;
    memset(scratch, 0, area * sizeof(float));
    for (int tap = 0; tap < TAPS; tap++) add_share(scratch, job->second + tap * area, share_of_tap(group, tap, job->in_pairs), area);
    pack_panels(job->panels + group * panel_floats(size, size), scratch, size, size, job->in_pairs);
    if (job->out_grad) memset(job->group_grads + group * area, 0, area * sizeof(float));
}

static void weight_grad_task(const void *context, int64_t tap, void *scratch) {
    (void)scratch;
    const Job *job = context;
    const bool in_pairs = job->in_pairs;
    const int64_t area = job->channels * job->channels;
    for (int group = 0; group < GROUPS; group++)
        add_share(job->second_grad + tap * area, job->group_grads + group * area, share_of_tap(group, tap, in_pairs), area);
}

// With `out_grad` this is the backward pass, which adds to the other gradients.
EXPORT int stem(const float *x, const float *first, const float *second, const float *bias, void *out,
                const void *out_grad, float *small_grads, float *second_grad, const Span *spans, int64_t span_count,
                int64_t bands, int64_t channels, int64_t before, int64_t bf16, int64_t in_pairs) {
    Job job = {x, first, second, bias, out, out_grad, small_grads, second_grad, spans, bands, channels, before,
               ceil_div(channels, LANES) * LANES, bf16, in_pairs};
    const int64_t tiles = span_count * tiles_across(&job, in_pairs), area = channels * channels;
    const int64_t chunk = min64(tiles, CHUNK_TASKS * TASK_TILES), floats = tile_floats(&job, in_pairs);
    job.panels = allocate_floats(GROUPS * panel_floats(channels, channels));
    job.group_grads = allocate_floats(out_grad ? GROUPS * area : 0);
    job.hidden = allocate_floats(chunk * floats), job.products = allocate_floats(chunk * floats);
    int failed = !job.panels || !job.group_grads || !job.hidden || !job.products
              || run_tasks(weight_task, &job, GROUPS, area * sizeof(float));
    // Padding lanes are computed and never used. They are zeroed, since denormal garbage would be slow.
    if (!failed && job.pitch > channels)
        memset(job.hidden, 0, chunk * floats * sizeof(float)), memset(job.products, 0, chunk * floats * sizeof(float));
    for (; !failed && job.first_tile < tiles; job.first_tile += chunk) {
        job.tiles = min64(chunk, tiles - job.first_tile);
        const int64_t tasks = ceil_div(job.tiles, TASK_TILES);
        failed = run_tasks(opening_task, &job, tasks, floats * sizeof(float))
              || run_tasks(product_task, &job, GROUPS, CORRELATION_BYTES)
              || run_tasks(closing_task, &job, tasks, floats * sizeof(float));
    }
    failed = failed || (out_grad && run_tasks(weight_grad_task, &job, TAPS, 0));
    free(job.panels), free(job.group_grads), free(job.hidden), free(job.products);
    return failed;
}
