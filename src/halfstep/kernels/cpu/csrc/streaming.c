// The next chunks of a stream through all the layers of a cache-aware Conformer.
#include <stdlib.h>

#include "layers.h"
#include "tasks.h"
#include "tile.h"

// Python writes these as a table of 64-bit fields.
typedef struct {
    Norm first_norm, attention_norm, conv_norm, inner_norm, second_norm, out_norm;
    const float *positions;  // [heads, size, pitch], from the distance left + chunk - 1 down; or NULL
    const float *biases;     // [2, heads, size]
    const float *taps;       // [kernel + 1, width], with the bias last
    Matrix first_expand, first_out, qkv, attention_out, conv_expand, conv_out, second_expand, second_out;
} Layer;

typedef struct {
    const Layer *layer;
    const float *qkv;
    float *out, *keys, *values;  // [heads, size, pitch] and [heads, pitch, size], with `held` frames so far
    int64_t rows, heads, size, pitch, held, left, chunk;
} Attention;

// c = a b. Whole vectors of b's rows are read.
static void product(float *c, int64_t c_step, const float *a, int64_t a_step, const float *b, int64_t b_step,
                    int64_t rows, int64_t columns, int64_t depth) {
    for (int64_t j = 0; j < columns; j += PANEL)
        for (int64_t i = 0; i < rows; i += ROWS) {
            const Tile tile = {c + i * c_step + j, c_step, rows - i, columns - j};
            multiply_tile(false, &tile, a + i * a_step, a_step, 1, b + j, b_step, depth, (Prefetch){(char *)c});
        }
}

// In place: the softmax of scores + extra.
INLINE void softmax(float *scores, const float *extra, int64_t length) {
    vec top = splat(-INFINITY), total = splat(0);
    FOR_VECTORS(j, count, 0, length,
        if (extra) add_to(scores, j, count, load(extra, j, count, false));
        top = larger(top, first_lanes(count, load(scores, j, count, false), -INFINITY));
    );
    const float shift = largest_of(top);
    FOR_VECTORS(j, count, 0, length,
        // Weights below e^-40 become zero, before their products turn into slow denormal numbers.
        const vec below = first_lanes(count, load(scores, j, count, false) - shift, -INFINITY);
        const vec power = choose(below < -40.0f, splat(0), exponential(below));
        store(scores, j, count, false, power);
        total += power;
    );
    const float gain = 1 / sum_of(total);
    FOR_VECTORS(j, count, 0, length, store(scores, j, count, false, load(scores, j, count, false) * gain););
}

static void attention_task(const void *context, int64_t head, void *scratch) {
    const Attention job = *(const Attention *)context;
    const int64_t size = job.size, width = job.heads * size, pitch = job.pitch, own = head * size;
    const float *positions = job.layer->positions, scale = 1 / sqrtf(size);
    float *keys = job.keys + own * pitch, *values = job.values + own * pitch;
    float *queries = scratch, *scores = queries + 2 * job.chunk * size, *by_distance = scores + job.chunk * pitch;
    for (int64_t i = 0; i < job.rows; i++) {
        const float *key = job.qkv + (3 * i + 1) * width + own;
        for (int64_t d = 0; d < size; d++) keys[d * pitch + job.held + i] = key[d];
        memcpy(values + (job.held + i) * size, key + width, size * sizeof(float));
    }
    for (int64_t top = 0; top < job.rows; top += job.chunk) {
        const int64_t rows = min64(job.chunk, job.rows - top), earlier = min64(job.left, job.held + top);
        const int64_t first = job.held + top - earlier, seen = earlier + rows;
        for (int64_t n = 0; n < 2 * rows; n++)
            FOR_VECTORS(d, count, 0, size,
                vec query = load(job.qkv, (top + n % rows) * 3 * width + own + d, count, false);
                if (positions) query += load(job.layer->biases, n / rows * width + own + d, count, false);
                store(queries, n * size + d, count, false, query * scale);
            );
        product(scores, pitch, queries, size, keys + first, pitch, rows, seen, size);
        // Query i and key j meet at column j + rows - 1 - i of `by_distance`.
        const int64_t farthest = job.left + job.chunk - earlier - rows;
        if (positions)
            product(by_distance, pitch, queries + rows * size, size, positions + own * pitch + farthest, pitch, rows,
                    seen + rows - 1, size);
        for (int64_t i = 0; i < rows; i++)
            softmax(scores + i * pitch, positions ? by_distance + i * pitch + rows - 1 - i : NULL, seen);
        product(job.out + top * width + own, width, scores, pitch, values + first * size, size, rows, size, seen);
    }
}

// Adds gain times the branch in `x` to the stream, and writes the stream's norm to `out`.
static void add_and_norm(Norm norm, float *stream, const float *x, float gain, float *out, int64_t rows, int64_t width,
                         float eps) {
    if (x) FOR_VECTORS(i, count, 0, rows * width, add_to(stream, i, count, gain * load(x, i, count, false)););
    for (int64_t row = 0; row < rows; row++) normalize(norm, stream + row * width, out + row * width, width, eps);
}

// GLU, depthwise convolution, norm and SiLU. `inputs` begins with the kernel - 1 earlier rows, and has room for all.
static void convolve(const Layer *layer, const float *gated, float *inputs, float *out, int64_t rows, int64_t width,
                     int64_t kernel, float eps) {
    for (int64_t i = 0; i < rows; i++) {
        FOR_VECTORS(c, count, 0, width,
            const vec gate = sigmoid_denominator(load(gated, (2 * i + 1) * width + c, count, false));
            store(inputs, (kernel - 1 + i) * width + c, count, false, load(gated, 2 * i * width + c, count, false) / gate);
            vec sum = load(layer->taps, kernel * width + c, count, false);
            for (int64_t k = 0; k < kernel; k++)
                sum += load(layer->taps, k * width + c, count, false) * load(inputs, (i + k) * width + c, count, false);
            store(out, i * width + c, count, false, sum);
        );
        if (layer->inner_norm.gain) normalize(layer->inner_norm, out + i * width, out + i * width, width, eps);
    }
    activate_block(out, width, rows, width, WITH_SILU);
}

// `stream` is [rows, width] and becomes the output. Each layer has its keys and its values in `cache`, and
// [kernel - 1, width] inputs of its convolution in `history`.
EXPORT int stream_conformer(const Layer *layers, float *stream, float *cache, float *history, int64_t count,
                            int64_t rows, int64_t heads, int64_t size, int64_t pitch, int64_t held, int64_t left,
                            int64_t chunk, int64_t kernel, double eps) {
    const int64_t width = heads * size, wide = max64(3 * width, layers->first_expand.outputs), kept = (kernel - 1) * width;
    float *x = malloc((rows * (3 * width + wide) + kept) * sizeof(float));
    if (!x) return 1;
    float *y = x + rows * width, *inner = y + rows * width, *inputs = inner + rows * wide;
    int failed = 0;
    for (const Layer *layer = layers; layer < layers + count; layer++, cache += 2 * width * pitch, history += kept) {
        add_and_norm(layer->first_norm, stream, NULL, 0, x, rows, width, eps);
        failed |= multiply(&layer->first_expand, x, inner, rows, WITH_SILU);
        failed |= multiply(&layer->first_out, inner, x, rows, NO_ACTIVATION);

        add_and_norm(layer->attention_norm, stream, x, 0.5f, x, rows, width, eps);
        failed |= multiply(&layer->qkv, x, inner, rows, NO_ACTIVATION);
        const Attention job = {layer, inner, y, cache, cache + width * pitch, rows, heads, size, pitch, held, left, chunk};
        failed |= run_tasks(attention_task, &job, heads, 2 * chunk * (size + pitch) * sizeof(float));
        failed |= multiply(&layer->attention_out, y, x, rows, NO_ACTIVATION);

        add_and_norm(layer->conv_norm, stream, x, 1, x, rows, width, eps);
        failed |= multiply(&layer->conv_expand, x, inner, rows, NO_ACTIVATION);
        memcpy(inputs, history, kept * sizeof(float));
        convolve(layer, inner, inputs, y, rows, width, kernel, eps);
        memcpy(history, inputs + rows * width, kept * sizeof(float));
        failed |= multiply(&layer->conv_out, y, x, rows, NO_ACTIVATION);

        add_and_norm(layer->second_norm, stream, x, 1, x, rows, width, eps);
        failed |= multiply(&layer->second_expand, x, inner, rows, WITH_SILU);
        failed |= multiply(&layer->second_out, inner, x, rows, NO_ACTIVATION);
        add_and_norm(layer->out_norm, stream, x, 0.5f, stream, rows, width, eps);
    }
    free(x);
    return failed;
}
