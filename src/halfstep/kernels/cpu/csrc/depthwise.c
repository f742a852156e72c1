// Depthwise convolution along time on packed [frames, channels] matrices, with stride 1:
//     out[t, c] = bias[c] + sum over k of weight[c, k] * input[t - left + k * dilation, c], within each utterance.
// The input is x, or else activation(x * scale + shift), which is then never stored.
//
// A tile of one vector of channels is copied to scratch space that fits the first-level cache, with zeros outside the
// utterance. There the output and both gradients are one and the same correlation. Frames a dilation apart form a tile
// of their own, so the correlation never sees it.
// With `in_pairs`, a term is a pair of consecutive taps, and the signal holds each frame paired with the next.
#include "activation.h"
#include "tasks.h"

enum {
    STRIP = 64,  // channels in a task
    VECTORS = STRIP / LANES,
    TILE = 144,  // frames
    BLOCK = LANES == 16 ? 24 : 12,  // sums
    TAPS = LANES == 16 ? 4 : 3,  // with the sums and one input, three fill AVX2's 16 registers
    SLACK = 10,  // zeros after each buffer, since blocks of sums and taps run past the end (and spread a NaN a little)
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
    bool bf16, in_pairs, streams;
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
                                                   const vec *taps, int64_t tap_count, bool add, Upcoming *next, bool in_pairs) {
    const int64_t left = count - i, size = left >= 2 * BLOCK ? BLOCK : 4 * ceil_div(left, left > BLOCK ? 8 : 4);
    const int64_t first = max64(0, real.begin - i - size + 1) >> in_pairs;
    const int64_t last = (min64(tap_count, real.end - i) + in_pairs) >> in_pairs;
    UNROLL for (int each = 4; each <= BLOCK; each += 4)
        if (size == each) WITH_FORM(form, in_pairs, correlate_block(out, signal + i, taps, first, last, add, next, each, form));
    return min64(size, left);
}

// One vector of channels, with what lasts from tile to tile.
typedef struct {
    int64_t channel, count;
    vec scale, shift, bias, *taps, *grads;
} Lanes;

// Where a tile lies, counted in elements. Its context is `span` rows from `context` on, of which `real` are not padding.
typedef struct { int64_t start, context, step, length, span; Range real; } Tile;

typedef struct { vec *signal, *x, *input; } Buffers;

enum { AS_IT_IS = -1 };  // in the place of an activation

INLINE vec input_at(vec x, const Lanes lanes, const int activation) {
    return activation == AS_IT_IS ? x : activated(x * lanes.scale + lanes.shift, activation);
}

INLINE void gather_signal(vec *to, const void *matrix, const Lanes lanes, const Tile tile, const int activation,
                          const int count, const bool bf16, const bool in_pairs) {
    const Range real = tile.real;
    vec next = splat(0);
    for (int64_t j = real.end - 1; j >= real.begin; j--) {
        const vec own = input_at(load(matrix, tile.context + lanes.channel + j * tile.step, count, bf16), lanes, activation);
        to[j] = in_pairs ? round_and_pair(own, next) : own, next = own;
    }
    // `correlate` skips the zeros that lie further out.
    for (int64_t j = max64(0, real.begin - BLOCK); j < real.begin; j++) to[j] = splat(0);
    for (int64_t j = real.end; j < min64(tile.span, real.end + BLOCK) + SLACK; j++) to[j] = splat(0);
    if (in_pairs && real.begin) to[real.begin - 1] = round_and_pair(splat(0), next);
}

INLINE void forward_tile(const Job job, const Lanes lanes, const Tile tile, vec *signal, Upcoming *next,
                         const int count, const bool bf16, const bool in_pairs) {
    if (!job.scale) gather_signal(signal, job.x, lanes, tile, AS_IT_IS, count, bf16, in_pairs);
    else WITH_ACTIVATION(activation, job.activation, gather_signal(signal, job.x, lanes, tile, activation, count, bf16, in_pairs));
    for (int64_t i = 0, size; i < tile.length; i += size) {
        vec sums[BLOCK];
        size = correlate(sums, i, tile.length, signal, tile.real, lanes.taps, job.kernel, false, next, in_pairs);
        for (int64_t n = 0; n < size; n++)
            store_or_stream(job.out, tile.start + (i + n) * tile.step + lanes.channel, count, bf16, job.streams, sums[n] + lanes.bias);
    }
}

// The tile's own rows of x, and its input as the terms of the weight's gradient.
INLINE void gather_terms(const Buffers to, const void *x, const Lanes lanes, const Tile tile, const int activation,
                         const int count, const bool bf16, const bool in_pairs) {
#define INPUT(j) input_at(to.x[j] = load(x, tile.start + lanes.channel + (j) * tile.step, count, bf16), lanes, activation)
    vec *term = to.input;
    for (int64_t j = 0; j < tile.length; j += 1 + in_pairs) {
        const vec first = INPUT(j);
        *term++ = in_pairs ? round_and_pair(first, j + 1 < tile.length ? INPUT(j + 1) : splat(0)) : first;
    }
#undef INPUT
    UNROLL for (int j = 0; j < TAPS; j++) term[j] = splat(0);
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
                          const int count, const bool bf16, const bool in_pairs) {
    vec *signal = buffers.signal;
    gather_signal(signal, job.out, lanes, tile, AS_IT_IS, count, bf16, in_pairs);
    if (!job.scale) gather_terms(buffers, job.x, lanes, tile, AS_IT_IS, count, bf16, in_pairs);
    else WITH_ACTIVATION(activation, job.activation, gather_terms(buffers, job.x, lanes, tile, activation, count, bf16, in_pairs));
    if (job.bias) {
        const vec *own_grads = signal + (tile.start - tile.context) / tile.step;
        vec total = splat(0);
        for (int64_t j = 0; j < tile.length; j++) total += in_pairs ? first_of(own_grads[j]) : own_grads[j];
        lanes.grads[BIAS_GRAD] += total;
    }
    for (int64_t k = 0; k < job.kernel;)
        k += correlate(lanes.grads + TAP_GRADS + k, k, job.kernel, signal, tile.real, buffers.input, tile.length, true, next, in_pairs);
    for (int64_t i = 0, size; job.x_grad && i < tile.length; i += size) {
        vec sums[BLOCK];
        size = correlate(sums, i, tile.length, signal, tile.real, lanes.taps, job.kernel, false, next, in_pairs);
        if (job.scale)
            WITH_ACTIVATION(activation, job.activation, undo_activation(sums, buffers.x + i, size, lanes, activation));
        for (int64_t n = 0; n < size; n++)
            store_or_stream(job.x_grad, tile.start + (i + n) * tile.step + lanes.channel, count, bf16, job.streams, sums[n]);
    }
}

INLINE void convolve_tile(const Job *job, const Lanes *strip, int64_t vectors, Tile tile, Buffers buffers, const bool bf16,
                          const bool in_pairs) {
    const int64_t ahead = tile.context + (TILE + job->kernel) * tile.step + strip->channel;
    const int64_t lines = tile.length * STRIP * (bf16 ? 2 : 4) / 64;
    // Some taps are skipped, so the pace allows for fewer turns of the inner loop than this.
    const int64_t turns = vectors * ceil_div(tile.length, BLOCK) * ceil_div(job->kernel, TAPS << in_pairs) * (1 + !!job->grads);
    const void *read = job->grads ? job->out : job->x, *written = job->grads ? job->x_grad : job->out;
    if (!written || job->streams) written = read;
    Upcoming next = {{element(job->x, ahead, bf16), element(read, ahead, bf16), element(written, ahead, bf16)},
                     tile.step * (bf16 ? 2 : 4), 0, min64(1 << 16, (lines << 16) / turns * 9 / 8)};
    for (int64_t v = 0; v < vectors; v++) {
#define WITH(count) job->grads ? backward_tile(*job, strip[v], tile, buffers, &next, count, bf16, in_pairs) \
                               : forward_tile(*job, strip[v], tile, buffers.signal, &next, count, bf16, in_pairs)
        strip[v].count == LANES ? WITH(LANES) : WITH(strip[v].count & (LANES - 1));
#undef WITH
        Upcoming rest = next;  // what the correlation had no time to fetch
        rest.pace = 1 << 16;
        while (rest.position < (lines << 16) * (v + 1) / vectors) fetch_line(&rest, bf16);
        next.position = rest.position;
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
                if (job->in_pairs) convolve_tile(job, strip, vectors, tile, buffers, true, true);
                else if (job->bf16) convolve_tile(job, strip, vectors, tile, buffers, true, false);
                else convolve_tile(job, strip, vectors, tile, buffers, false, false);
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
        for (int64_t k = 0; job->in_pairs && k < kernel; k++)
            lanes->taps[k] = 2 * k < kernel ? round_and_pair(lanes->taps[2 * k], lanes->taps[2 * k + 1]) : splat(0);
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
                     int64_t kernel, int64_t bf16, int64_t in_pairs) {
    // The parts order a sum, so they must not depend on the threads. Nothing has fetched a task's first rows, so a
    // task takes as many parts as still keeps the threads busy.
    const int64_t frames = offsets[utterances], parts = min64(frames / 512 + 1, 8), strips = ceil_div(channels, STRIP);
    const int64_t task_parts = max64(1, parts * strips / (4 * thread_count())), vectors = ceil_div(channels, LANES);
    vec *grads = weight_grad ? (vec *)allocate_floats(vectors * parts * (TAP_GRADS + kernel) * LANES) : NULL;
    Job job = {x, weight, scale, shift, bias, out, x_grad, weight_grad, vector_grads, grads, offsets, utterances, channels,
               kernel, dilation, left, activation, parts, task_parts, bf16, in_pairs,
               is_for_streaming(weight_grad ? x_grad : out, frames, channels, bf16)};
    const size_t bytes = scratch_vectors(kernel) * sizeof(vec);
    const int failed = (weight_grad && !grads) || run_tasks(convolve_task, &job, ceil_div(parts, task_parts) * strips, bytes)
                    || (grads && run_tasks(sum_task, &job, vectors, bytes));
    free(grads);
    return failed;
}
