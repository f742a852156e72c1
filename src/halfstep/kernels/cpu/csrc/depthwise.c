// Depthwise convolution along time on packed [frames, channels] matrices, with stride 1:
//     out[t, c] = bias[c] + sum over k of weight[c, k] * input[t - left + k * dilation, c], within each utterance.
// The input is x, or else activation(x * scale + shift), which is then never stored.
//
// A tile of one vector of channels is copied to scratch space that fits the first-level cache, with zeros outside the
// utterance. There the output and both gradients are one and the same correlation. Frames a dilation apart form a tile
// of their own, so the correlation never sees it.
// In bf16, a term is a pair of consecutive taps, and the signal holds each frame paired with the next.
#include "activation.h"
#include "tasks.h"

enum {
    STRIP = 64,  // channels in a task
    VECTORS = STRIP / LANES,
    TILE = 144,  // frames
    BLOCK = 12,  // sums
    TAPS = LANES == 16 ? 4 : 3,  // with the sums and one input, three fill AVX2's 16 registers
    SLACK = 10,  // zeros after each buffer, since blocks of sums and taps run past the end
};

enum { SCALE_GRAD, SHIFT_GRAD, BIAS_GRAD, TAP_GRADS };

typedef struct {
    const void *x;
    const float *weight;         // [channels, kernel]
    const float *scale, *shift, *bias;  // [channels], or NULL
    void *out;                   // in the backward pass its gradient, which is only read
    void *x_grad;                // from here on, backward only; NULL if it is not needed
    float *weight_grad, *vector_grads;  // the latter is [3, channels]
    vec *grads;                  // [vectors of channels, parts, TAP_GRADS + kernel]: each part's share of those
    const int64_t *offsets;
    int64_t utterances, channels, kernel, dilation, left, activation, parts, task_parts;
    bool bf16, streams;
} Job;

// The strip's later rows in three matrices. They lie too far apart for the hardware to follow, so the correlation
// fetches them at an even pace. `position` and `pace` count 2^-16 of a cache line.
typedef struct { const char *at[3]; int64_t step, position, pace; } Upcoming;

INLINE void fetch_line(Upcoming *next, const bool bf16) {
    const uint64_t lines = STRIP * (bf16 ? 2 : 4) / 64, line = next->position >> 16;
    UNROLL for (int n = 0; n < 3; n++) __builtin_prefetch(next->at[n] + line / lines * next->step + line % lines * 64, 0, 2);
    next->position += next->pace;
}

// out[i] (+)= sum over k of taps[k] * signal[i + k], or signal[i + 2 k] with pairs, for `size` values of i.
INLINE void correlate_block(vec *out, const vec *signal, const vec *taps, int64_t first, int64_t last, bool add,
                            Upcoming *upcoming, const int size, const int form) {
    const int step = form == FLOATS ? 1 : 2;
    Upcoming next = *upcoming;
    vec sums[BLOCK];
    UNROLL for (int i = 0; i < size; i++) sums[i] = splat(0);
    for (int64_t k = first; k < last; k += TAPS) {
        vec tap[TAPS];
        UNROLL for (int j = 0; j < TAPS; j++) tap[j] = taps[k + j];
        fetch_line(&next, form != FLOATS);
        UNROLL for (int i = 0; i < size + step * (TAPS - 1); i++) {
            vec value = signal[step * k + i];
            UNROLL for (int j = TAPS - 1; j >= 0; j--) {
                const int n = i - step * j;
                if (n >= 0 && n < size) sums[n] = add_products(sums[n], tap[j], value, form);
            }
        }
    }
    if (add) UNROLL for (int i = 0; i < size; i++) sums[i] += out[i];
    UNROLL for (int i = 0; i < size; i++) out[i] = sums[i];
    upcoming->position = next.position;
}

typedef struct { int64_t begin, end; } Range;

// Computes the next few of `count` sums, from the `i`-th on, and returns how many. Taps that would meet only the zeros
// outside `real` are skipped.
static __attribute__((noinline)) int64_t correlate(vec *out, int64_t i, int64_t count, const vec *signal, Range real,
                                                   const vec *taps, int64_t tap_count, bool add, Upcoming *next, bool bf16) {
    const int64_t left = count - i, size = left > 16 || (left > 8 && left <= BLOCK) ? BLOCK : left > 4 ? 8 : 4;
    const int64_t first = max64(0, real.begin - i - size + 1) >> bf16, last = (min64(tap_count, real.end - i) + bf16) >> bf16;
#define WITH(size) WITH_FORM(form, bf16, correlate_block(out, signal + i, taps, first, last, add, next, size, form))
    if (size == BLOCK) WITH(BLOCK);
    else if (size == 8) WITH(8);
    else WITH(4);
#undef WITH
    return min64(size, left);
}

// In place, pairs every `step`-th of these rounded values with the next. The zeros after them stay zeros.
INLINE void pair_up(vec *values, int64_t count, const int step) {
    const int64_t pairs = ceil_div(count, step);
    for (int64_t i = 0; i < pairs; i++) values[i] = paired(values[step * i], values[step * i + 1]);
    for (int64_t i = pairs; step > 1 && i < pairs + TAPS; i++) values[i] = splat(0);
}

// One vector of channels, with what lasts from tile to tile.
typedef struct {
    int64_t channel, count;
    vec scale, shift, bias, *taps, *grads;
} Lanes;

// Where a tile lies, counted in elements. Its context is `span` rows from `context` on, of which `real` are not padding.
typedef struct { int64_t start, context, step, length, span; Range real; } Tile;

typedef struct { vec *signal, *x, *input; } Buffers;

INLINE void gather(vec *to, const void *matrix, int64_t start, int64_t step, Range real, int64_t length, int count, bool bf16) {
    for (int64_t j = real.begin; j < real.end; j++) to[j] = load(matrix, start + j * step, count, bf16);
    memset(to, 0, real.begin * sizeof(vec));
    memset(to + real.end, 0, (length + SLACK - real.end) * sizeof(vec));
}

INLINE void apply_activation(vec *to, const vec *x, Range rows, const Lanes lanes, const int activation, const bool bf16) {
    for (int64_t j = rows.begin; j < rows.end; j++) {
        const vec input = activated(x[j] * lanes.scale + lanes.shift, activation);
        to[j] = bf16 ? rounded(input) : input;
    }
}

INLINE void forward_tile(const Job job, const Lanes lanes, const Tile tile, vec *signal, Upcoming *next,
                         const int count, const bool bf16) {
    gather(signal, job.x, tile.context + lanes.channel, tile.step, tile.real, tile.span, count, bf16);
    if (job.scale) WITH_ACTIVATION(activation, job.activation, apply_activation(signal, signal, tile.real, lanes, activation, bf16));
    if (bf16) pair_up(signal, tile.real.end, 1);
    for (int64_t i = 0, size; i < tile.length; i += size) {
        vec sums[BLOCK];
        size = correlate(sums, i, tile.length, signal, tile.real, lanes.taps, job.kernel, false, next, bf16);
        for (int64_t n = 0; n < size; n++)
            store_or_stream(job.out, tile.start + (i + n) * tile.step + lanes.channel, count, bf16, job.streams, sums[n] + lanes.bias);
    }
}

// Turns gradients of the input into those of x, in place.
INLINE void undo_activation(vec *grads, const vec *x, int64_t rows, const Lanes lanes, const int activation) {
    vec of_scale = splat(0), of_shift = splat(0);
    for (int64_t j = 0; j < rows; j++) {
        const vec grad = through_activation(grads[j], x[j] * lanes.scale + lanes.shift, activation);
        of_scale += grad * x[j], of_shift += grad, grads[j] = grad * lanes.scale;
    }
    lanes.grads[SCALE_GRAD] += of_scale, lanes.grads[SHIFT_GRAD] += of_shift;
}

INLINE void backward_tile(const Job job, const Lanes lanes, const Tile tile, const Buffers buffers, Upcoming *next,
                          const int count, const bool bf16) {
    const Range own = {0, tile.length};
    vec *signal = buffers.signal, *input = job.scale ? buffers.input : buffers.x;
    gather(signal, job.out, tile.context + lanes.channel, tile.step, tile.real, tile.span, count, bf16);
    gather(buffers.x, job.x, tile.start + lanes.channel, tile.step, own, tile.length, count, bf16);
    if (job.scale) {
        WITH_ACTIVATION(activation, job.activation, apply_activation(input, buffers.x, own, lanes, activation, bf16));
        memset(input + tile.length, 0, SLACK * sizeof(vec));
    }
    if (job.bias) {
        const vec *own_grads = signal + (tile.start - tile.context) / tile.step;
        vec total = splat(0);
        for (int64_t j = 0; j < tile.length; j++) total += own_grads[j];
        lanes.grads[BIAS_GRAD] += total;
    }
    if (bf16) pair_up(signal, tile.real.end, 1), pair_up(input, tile.length, 2);
    for (int64_t k = 0; k < job.kernel;)
        k += correlate(lanes.grads + TAP_GRADS + k, k, job.kernel, signal, tile.real, input, tile.length, true, next, bf16);
    for (int64_t i = 0, size; job.x_grad && i < tile.length; i += size) {
        vec sums[BLOCK];
        size = correlate(sums, i, tile.length, signal, tile.real, lanes.taps, job.kernel, false, next, bf16);
        if (job.scale)
            WITH_ACTIVATION(activation, job.activation, undo_activation(sums, buffers.x + i, size, lanes, activation));
        for (int64_t n = 0; n < size; n++)
            store_or_stream(job.x_grad, tile.start + (i + n) * tile.step + lanes.channel, count, bf16, job.streams, sums[n]);
    }
}

INLINE void convolve_tile(const Job *job, const Lanes *strip, int64_t vectors, Tile tile, Buffers buffers, const bool bf16) {
    const int64_t ahead = tile.context + (TILE + job->kernel) * tile.step + strip->channel;
    const int64_t lines = tile.length * STRIP * (bf16 ? 2 : 4) / 64;
    // Some taps are skipped, so the pace allows for fewer turns of the inner loop than this.
    const int64_t turns = vectors * ceil_div(tile.length, BLOCK) * ceil_div(job->kernel, TAPS << bf16) * (1 + !!job->grads);
    const void *read = job->grads ? job->out : job->x, *written = job->grads ? job->x_grad : job->out;
    if (!written || job->streams) written = read;
    Upcoming next = {{element(job->x, ahead, bf16), element(read, ahead, bf16), element(written, ahead, bf16)},
                     tile.step * (bf16 ? 2 : 4), 0, min64(1 << 16, (lines << 16) / turns * 9 / 8)};
    for (int64_t v = 0; v < vectors; v++) {
#define WITH(count) job->grads ? backward_tile(*job, strip[v], tile, buffers, &next, count, bf16) \
                               : forward_tile(*job, strip[v], tile, buffers.signal, &next, count, bf16)
        strip[v].count == LANES ? WITH(LANES) : WITH(strip[v].count & (LANES - 1));
#undef WITH
        for (Upcoming rest = next; rest.pace = 1 << 16, rest.position < (lines << 16) * (v + 1) / vectors; next.position = rest.position)
            fetch_line(&rest, bf16);
    }
}

static void convolve_frames(const Job *job, const Lanes *strip, int64_t vectors, Range own, Buffers buffers) {
    const int64_t channels = job->channels, kernel = job->kernel, dilation = job->dilation;
    // The backward pass correlates with the kernel reversed.
    const int64_t left = job->grads ? dilation * (kernel - 1) - job->left : job->left;
    for (int64_t u = 0; u < job->utterances; u++) {
        const int64_t begin = job->offsets[u], end = job->offsets[u + 1], stop = min64(end, own.end);
        for (int64_t phase = 0; phase < dilation; phase++)
            for (int64_t t = max64(begin, own.begin) + phase; t < stop; t += TILE * dilation) {
                const int64_t length = min64(TILE, ceil_div(stop - t, dilation)), span = length + kernel - 1;
                const Range real = {ceil_div(max64(0, begin - (t - left)), dilation), min64(span, ceil_div(end - (t - left), dilation))};
                const Tile tile = {t * channels, (t - left) * channels, dilation * channels, length, span, real};
                job->bf16 ? convolve_tile(job, strip, vectors, tile, buffers, true) : convolve_tile(job, strip, vectors, tile, buffers, false);
            }
    }
}

static int64_t scratch_vectors(int64_t kernel) { return 3 * (TILE + SLACK) + kernel + 2 * VECTORS * (TAP_GRADS + kernel + SLACK); }

// A strip of channels, for several consecutive parts of the frames.
static void convolve_task(const void *context, int64_t task, void *scratch) {
    const Job *job = context;
    const int64_t channels = job->channels, kernel = job->kernel, pitch = TAP_GRADS + kernel + SLACK;
    const int64_t strips = ceil_div(channels, STRIP), first = task % strips * STRIP, first_part = task / strips * job->task_parts;
    const int64_t vectors = min64(VECTORS, ceil_div(channels - first, LANES)), frames = job->offsets[job->utterances];
    vec *taps = scratch, *grads = taps + VECTORS * pitch, *x = grads + VECTORS * pitch;
    const Buffers buffers = {x + 2 * (TILE + SLACK), x, x + TILE + SLACK};
    Lanes strip[VECTORS];
    memset(taps, 0, VECTORS * pitch * sizeof(vec));
    for (int64_t v = 0, c = first; v < vectors; v++, c += LANES) {
        Lanes *lanes = strip + v;
        *lanes = (Lanes){c, min64(LANES, channels - c), .taps = taps + v * pitch, .grads = grads + v * pitch};
        if (job->scale) lanes->scale = load(job->scale, c, lanes->count, false), lanes->shift = load(job->shift, c, lanes->count, false);
        if (job->bias) lanes->bias = load(job->bias, c, lanes->count, false);
        for (int64_t lane = 0; lane < lanes->count; lane++)
            for (int64_t k = 0; k < kernel; k++)
                ((float *)lanes->taps)[(job->grads ? kernel - 1 - k : k) * LANES + lane] = job->weight[(c + lane) * kernel + k];
        for (int64_t k = 0; job->bf16 && k < kernel; k++) lanes->taps[k] = rounded(lanes->taps[k]);
        if (job->bf16) pair_up(lanes->taps, kernel, 2);
    }
    for (int64_t part = first_part; part < min64(job->parts, first_part + job->task_parts); part++) {
        memset(grads, 0, VECTORS * pitch * sizeof(vec));
        convolve_frames(job, strip, vectors, (Range){frames * part / job->parts, frames * (part + 1) / job->parts}, buffers);
        for (int64_t v = 0; job->grads && v < vectors; v++)
            memcpy(job->grads + ((first / LANES + v) * job->parts + part) * (TAP_GRADS + kernel), strip[v].grads,
                   (TAP_GRADS + kernel) * sizeof(vec));
    }
}

// Sums the parts for one vector of channels.
static void sum_task(const void *context, int64_t index, void *scratch) {
    const Job *job = context;
    const int64_t kernel = job->kernel, size = TAP_GRADS + kernel, first = index * LANES, count = min64(LANES, job->channels - first);
    float *totals = scratch;
    sum_parts(totals, (const float *)(job->grads + index * job->parts * size), job->parts, size * LANES);
    for (int n = 0; n < TAP_GRADS; n++) memcpy(job->vector_grads + n * job->channels + first, totals + n * LANES, count * sizeof(float));
    for (int64_t lane = 0; lane < count; lane++)
        for (int64_t k = 0; k < kernel; k++) job->weight_grad[(first + lane) * kernel + k] = totals[(size - 1 - k) * LANES + lane];
}

// `left` must be a multiple of `dilation`. With `weight_grad` this is the backward pass.
EXPORT int depthwise(const void *x, const float *weight, const float *scale, const float *shift, const float *bias,
                     void *out, void *x_grad, float *weight_grad, float *vector_grads, const int64_t *offsets,
                     int64_t dilation, int64_t left, int64_t activation, int64_t utterances, int64_t channels,
                     int64_t kernel, int64_t bf16) {
    // The parts order a sum, so they must not depend on the threads. Nothing has fetched a task's first rows, so a
    // task takes as many parts as still keeps the threads busy.
    const int64_t frames = offsets[utterances], parts = min64(frames / 512 + 1, 8), strips = ceil_div(channels, STRIP);
    const int64_t task_parts = max64(1, parts * strips / (4 * thread_count())), vectors = ceil_div(channels, LANES);
    vec *grads = weight_grad ? (vec *)allocate_floats(vectors * parts * (TAP_GRADS + kernel) * LANES) : NULL;
    Job job = {x, weight, scale, shift, bias, out, x_grad, weight_grad, vector_grads, grads, offsets, utterances, channels,
               kernel, dilation, left, activation, parts, task_parts, bf16,
               is_for_streaming(weight_grad ? x_grad : out, frames, channels, bf16)};
    const size_t bytes = scratch_vectors(kernel) * sizeof(vec);
    const int failed = (weight_grad && !grads) || run_tasks(convolve_task, &job, ceil_div(parts, task_parts) * strips, bytes)
                    || (grads && run_tasks(sum_task, &job, vectors, bytes));
    free(grads);
    return failed;
}
