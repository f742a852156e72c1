// A Conformer's first two layers, each a 3x3 convolution at a stride of 2 and ReLU, on packed features.
//
// The hidden image between them is never stored. A tile of 4x4 outputs needs 9x9 hidden values, which are
// computed where they are used. Along each axis the second layer's middle tap sees only the odd values and its
// outer taps only the even ones, where Winograd's F(4, 2) gives four outputs from five products instead of eight.
// So a tile takes 81 products of a row with a [channels, channels] matrix, not 144.
#include <math.h>

#include "matmul.h"
#include "tasks.h"

enum {
    OUTPUTS = 4,
    SIDE = 2 * OUTPUTS + 1,
    POINTS = SIDE * SIDE,
    SEEN = 2 * SIDE + 1,  // features along each side of a tile
    TAPS = 9,
    GROUPS = 39,
    TASK_TILES = 6,
    CHUNK_TASKS = 21,  // the tiles of so many tasks go through all stages together, while they are in the cache
};

// Along one axis, outputs = FROM_POINTS ((FROM_TAPS taps) * (TO_POINTS hidden)). The even points evaluate
// polynomials at 0, 1, -1, 2 and infinity; the odd ones are the hidden values themselves.
static const float TO_POINTS[SIDE][SIDE] = {
    {2, 0, -1, 0, -2, 0, 1},    {[1] = 1}, {0, 0, -2, 0, -1, 0, 1}, {[3] = 1},
    {0, 0, 2, 0, -3, 0, 1},     {[5] = 1}, {0, 0, -1, 0, 0, 0, 1},  {[7] = 1},
    {0, 0, 2, 0, -1, 0, -2, 0, 1},
};
static const float FROM_TAPS[SIDE][3] = {
    {1. / 2, 0, 0},       {0, 1, 0}, {-1. / 2, 0, -1. / 2}, {0, 1, 0},
    {-1. / 6, 0, 1. / 6}, {0, 1, 0}, {1. / 6, 0, 1. / 3},   {0, 1, 0},
    {0, 0, 1},
};
static const float FROM_POINTS[SIDE][SIDE] = {
    {1, 1, 1, 0, 1, 0, 1, 0, 0},
    {0, 0, 1, 1, -1, 0, 2, 0, 0},
    {0, 0, 1, 0, 1, 1, 4, 0, 0},
    {0, 0, 1, 0, -1, 0, 8, 1, 1},
};

// to = matrix from, or its transpose. Once this is unrolled, the zeros cost nothing.
INLINE void apply(vec *to, const int outputs, const vec *from, const int inputs, const float matrix[SIDE][SIDE],
                  const bool transposed) {
    UNROLL for (int i = 0; i < outputs; i++) {
        to[i] = splat(-0.0f);
        UNROLL for (int j = 0; j < inputs; j++) {
            const float factor = transposed ? matrix[j][i] : matrix[i][j];
            if (factor != 0) to[i] += factor * from[j];
        }
    }
}

// The same along time, in place, for each column of a tile's points.
INLINE void apply_down(float *points, int64_t pitch, const int outputs, const int inputs,
                       const float matrix[SIDE][SIDE], const bool transposed) {
    for (int64_t c = 0; c < SIDE * pitch; c += LANES) {
        vec from[SIDE], to[SIDE];
        UNROLL for (int i = 0; i < inputs; i++) from[i] = load(points, i * SIDE * pitch + c, LANES, false);
        apply(to, outputs, from, inputs, matrix, transposed);
        UNROLL for (int i = 0; i < outputs; i++) store(points, i * SIDE * pitch + c, LANES, false, to[i]);
    }
}

// Points that meet the same matrix: those of an odd row or column share the middle tap.
typedef struct { int64_t first, step, count; } Group;

static Group group_at(int64_t n) {
    if (n < SIDE) return (Group){n * SIDE + 1, 2, OUTPUTS};
    if (n < SIDE + 5) return (Group){SIDE + 2 * (n - SIDE), 2 * SIDE, OUTPUTS};
    n -= SIDE + 5;
    return (Group){n / 5 * 2 * SIDE + n % 5 * 2, 0, 1};
}

static float share_of_tap(int64_t group, int64_t tap) {
    const int64_t point = group_at(group).first;
    return FROM_TAPS[point / SIDE][tap / 3] * FROM_TAPS[point % SIDE][tap % 3];
}

// Four output frames of an utterance, from its `time` on.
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
    float *panels, *group_grads, *hidden, *products;
    int64_t first_tile, tiles;  // of the chunk
} Job;

INLINE int64_t halved(const Job *job, int64_t size) { return (size + job->before) / 2; }
INLINE int64_t tiles_across(const Job *job) { return ceil_div(halved(job, halved(job, job->bands)), OUTPUTS); }
INLINE float *points_of(const Job *job, float *chunk, int64_t tile) { return chunk + tile * POINTS * job->pitch; }

typedef struct {
    float x[SEEN][SEEN];
    float floor[SIDE][SIDE];   // minus infinity where the hidden image is padding, which ReLU makes zero
    int64_t out, out_step;     // where the outputs lie
    int64_t times, bands;      // how many of them there are
} Place;

static void locate(const Job *job, int64_t tile, Place *place) {
    const int64_t number = job->first_tile + tile, band = number % tiles_across(job) * OUTPUTS;
    const Span span = job->spans[number / tiles_across(job)];
    const int64_t times = halved(job, span.x_frames), bands = halved(job, job->bands);
    const int64_t top = 2 * span.time - job->before, left = 2 * band - job->before;
    for (int64_t i = 0, t = 2 * top - job->before; i < SEEN; i++, t++)
        for (int64_t j = 0, f = 2 * left - job->before; j < SEEN; j++, f++) {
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
INLINE void first_layer(const Job *job, const Place *place, int64_t i, int64_t c, int count, vec sums[SIDE]) {
    const vec bias = load(job->first, TAPS * job->channels + c, count, false);
    UNROLL for (int j = 0; j < SIDE; j++) sums[j] = bias + place->floor[i][j];
    for (int row = 0; row < 3; row++)
        UNROLL for (int tap = 0; tap < 3; tap++) {
            const vec weight = load(job->first, (3 * row + tap) * job->channels + c, count, false);
            UNROLL for (int j = 0; j < SIDE; j++)
                sums[j] = add_product(sums[j], weight, splat(place->x[2 * i + row][2 * j + tap]));
        }
}

INLINE vec rectified(vec z) { return choose(z < 0.0f, splat(0), z); }  // a NaN goes through

static void hidden_to_points(const Job job, const Place *place, float *points) {
    for (int64_t i = 0; i < SIDE; i++)
        FOR_VECTORS(c, count, 0, job.channels,
            vec hidden[SIDE], mixed[SIDE];
            first_layer(&job, place, i, c, count, hidden);
            UNROLL for (int j = 0; j < SIDE; j++) hidden[j] = rectified(hidden[j]);
            apply(mixed, SIDE, hidden, SIDE, TO_POINTS, false);
            UNROLL for (int j = 0; j < SIDE; j++) store(points, (i * SIDE + j) * job.pitch + c, LANES, false, mixed[j]);
        );
    apply_down(points, job.pitch, SIDE, SIDE, TO_POINTS, false);
}

static void points_to_first_grads(const Job job, const Place *place, float *points, float *grads) {
    apply_down(points, job.pitch, SIDE, SIDE, TO_POINTS, true);
    for (int64_t i = 0; i < SIDE; i++)
        FOR_VECTORS(c, count, 0, job.channels,
            vec mixed[SIDE], grad[SIDE], hidden[SIDE], total = splat(0);
            first_layer(&job, place, i, c, count, hidden);
            UNROLL for (int j = 0; j < SIDE; j++) mixed[j] = load(points, (i * SIDE + j) * job.pitch + c, LANES, false);
            apply(grad, SIDE, mixed, SIDE, TO_POINTS, true);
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

static void points_to_out(const Job job, const Place *place, float *points) {
    apply_down(points, job.pitch, OUTPUTS, SIDE, FROM_POINTS, false);
    for (int64_t i = 0; i < place->times; i++)
        FOR_VECTORS(c, count, 0, job.channels,
            vec mixed[SIDE], out[OUTPUTS], bias = load(job.bias, c, count, false);
            UNROLL for (int j = 0; j < SIDE; j++) mixed[j] = load(points, (i * SIDE + j) * job.pitch + c, LANES, false);
            apply(out, OUTPUTS, mixed, SIDE, FROM_POINTS, false);
            UNROLL for (int j = 0; j < OUTPUTS; j++) {
                const int64_t at = place->out + i * place->out_step + j * job.channels + c;
                if (j < place->bands) store(job.out, at, count, job.bf16, rectified(out[j] + bias));
            }
        );
}

static void out_grad_to_points(const Job job, const Place *place, float *points, float *bias_grad) {
    for (int64_t i = 0; i < OUTPUTS; i++)
        FOR_VECTORS(c, count, 0, job.channels,
            vec grad[OUTPUTS] = {0}, mixed[SIDE], total = splat(0);
            UNROLL for (int j = 0; j < OUTPUTS; j++) {
                const int64_t at = place->out + i * place->out_step + j * job.channels + c;
                if (i >= place->times || j >= place->bands) continue;
                const ivec is_off = load(job.out, at, count, job.bf16) <= 0.0f;
                total += grad[j] = choose(is_off, splat(0), load(job.out_grad, at, count, job.bf16));
            }
            add_to(bias_grad, c, count, total);
            apply(mixed, SIDE, grad, OUTPUTS, FROM_POINTS, true);
            UNROLL for (int j = 0; j < SIDE; j++) store(points, (i * SIDE + j) * job.pitch + c, LANES, false, mixed[j]);
        );
    apply_down(points, job.pitch, SIDE, OUTPUTS, FROM_POINTS, true);
}

INLINE float *small_grads_of(const Job *job, int64_t task) {
    return job->small_grads + task * (TAPS + 2) * job->channels;
}

static void opening_task(const void *context, int64_t index, void *scratch) {
    const Job *job = context;
    for (int64_t tile = index * TASK_TILES; tile < min64(job->tiles, (index + 1) * TASK_TILES); tile++) {
        locate(job, tile, scratch);
        hidden_to_points(*job, scratch, points_of(job, job->hidden, tile));
        if (job->out_grad)
            out_grad_to_points(*job, scratch, points_of(job, job->products, tile),
                               small_grads_of(job, index) + (TAPS + 1) * job->channels);
    }
}

// In the backward pass, the hidden points make way for their gradients.
static void product_task(const void *context, int64_t index, void *scratch) {
    const Job *job = context;
    const Group group = group_at(index);
    const int64_t size = job->channels;
    float *panels = job->panels + index * panel_floats(size, size);
    for (int64_t n = 0, at = group.first * job->pitch; n < group.count; n++, at += group.step * job->pitch) {
        const Strided hidden = {job->hidden + at, POINTS * job->pitch}, products = {job->products + at, hidden.step};
        if (job->out_grad) {
            add_correlation(job->group_grads + index * size * size, products, hidden, job->tiles, size, size, scratch);
            multiply_panels(hidden, products, panels, job->tiles, size, size);
        } else {
            multiply_panels(products, hidden, panels, job->tiles, size, size);
        }
    }
}

static void closing_task(const void *context, int64_t index, void *scratch) {
    const Job *job = context;
    for (int64_t tile = index * TASK_TILES; tile < min64(job->tiles, (index + 1) * TASK_TILES); tile++) {
        locate(job, tile, scratch);
        if (job->out_grad)
            points_to_first_grads(*job, scratch, points_of(job, job->hidden, tile), small_grads_of(job, index));
        else points_to_out(*job, scratch, points_of(job, job->products, tile));
    }
}

static void add_share(float *to, const float *from, float share, int64_t size) {
    if (share != 0) FOR_VECTORS(i, count, 0, size, add_to(to, i, count, share * load(from, i, count, false)););
}

static void weight_task(const void *context, int64_t group, void *scratch) {
    const Job *job = context;
    const int64_t size = job->channels, area = size * size;
    memset(scratch, 0, area * sizeof(float));
    for (int tap = 0; tap < TAPS; tap++) add_share(scratch, job->second + tap * area, share_of_tap(group, tap), area);
    pack_panels(job->panels + group * panel_floats(size, size), scratch, size, size);
    if (job->out_grad) memset(job->group_grads + group * area, 0, area * sizeof(float));
}

static void weight_grad_task(const void *context, int64_t tap, void *scratch) {
    (void)scratch;
    const Job *job = context;
    const int64_t area = job->channels * job->channels;
    for (int group = 0; group < GROUPS; group++)
        add_share(job->second_grad + tap * area, job->group_grads + group * area, share_of_tap(group, tap), area);
}

// With `out_grad` this is the backward pass, which adds to the other gradients.
EXPORT int stem(const float *x, const float *first, const float *second, const float *bias, void *out,
                const void *out_grad, float *small_grads, float *second_grad, const Span *spans, int64_t span_count,
                int64_t bands, int64_t channels, int64_t before, int64_t bf16) {
    Job job = {x, first, second, bias, out, out_grad, small_grads, second_grad, spans, bands, channels, before,
               ceil_div(channels, LANES) * LANES, bf16};
    const int64_t tiles = span_count * tiles_across(&job), area = channels * channels;
    const int64_t chunk = min64(tiles, CHUNK_TASKS * TASK_TILES), chunk_floats = chunk * POINTS * job.pitch;
    job.panels = allocate_floats(GROUPS * panel_floats(channels, channels));
    job.group_grads = allocate_floats(out_grad ? GROUPS * area : 0);
    job.hidden = allocate_floats(chunk_floats), job.products = allocate_floats(chunk_floats);
    int failed = !job.panels || !job.group_grads || !job.hidden || !job.products
              || run_tasks(weight_task, &job, GROUPS, area * sizeof(float));
    // Padding lanes are computed and never used. They are zeroed, since denormal garbage would be slow.
    if (!failed && job.pitch > channels) memset(job.products, 0, chunk_floats * sizeof(float));
    for (; !failed && job.first_tile < tiles; job.first_tile += chunk) {
        job.tiles = min64(chunk, tiles - job.first_tile);
        const int64_t tasks = ceil_div(job.tiles, TASK_TILES);
        failed = run_tasks(opening_task, &job, tasks, sizeof(Place))
              || run_tasks(product_task, &job, GROUPS, CORRELATION_BYTES)
              || run_tasks(closing_task, &job, tasks, sizeof(Place));
    }
    failed = failed || (out_grad && run_tasks(weight_grad_task, &job, TAPS, 0));
    free(job.panels), free(job.group_grads), free(job.hidden), free(job.products);
    return failed;
}
