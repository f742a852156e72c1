// One token of each sequence through a whole Transformer decoder, with a KV cache.
#include <math.h>
#include <stdlib.h>

#include "layers.h"
#include "tasks.h"

int gate(const void *x, const void *factor, void *out, void *x_grad, void *factor_grad, int64_t count, int64_t curve,
         int64_t bf16);

typedef struct {
    Norm attention_norm, feed_forward_norm;
    const float *query_gain, *key_gain;
    Matrix qkv, attention_out, expand, factor, feed_forward_out;
} Block;
typedef struct {
    Norm norm;
    Matrix head;
    Block blocks[];
} Decoder;

// Adds the branch in `x` to the stream, and replaces it with the stream's norm.
static void add_and_norm(Norm norm, float *stream, float *x, int64_t rows, int64_t width, float eps) {
    FOR_VECTORS(i, count, 0, rows * width, add_to(stream, i, count, load(x, i, count, false)););
    for (int64_t row = 0; row < rows; row++) normalize(norm, stream + row * width, x + row * width, width, eps);
}

typedef struct {
    float *qkv, *out;      // [rows, groups, queries + 2, size] and [rows, groups, queries, size]
    float *keys, *values;  // [rows, groups, capacity, size]
    const float *rope;     // [2, capacity, pairs]: cosines, then sines
    const int64_t *positions;
    int64_t rows, groups, queries, size, pairs, capacity, window;
} Attention;

// Normalizes and rotates the queries and keys, and writes the keys and values to the cache.
static void extend_cache(const Attention job, const Block *block, float eps) {
    for (int64_t group = 0; group < job.rows * job.groups; group++) {
        const int64_t position = job.positions[group / job.groups], slot = (group * job.capacity + position) * job.size;
        float *head = job.qkv + group * (job.queries + 2) * job.size;
        for (int64_t n = 0; n <= job.queries; n++, head += job.size) {
            const Norm norm = {n < job.queries ? block->query_gain : block->key_gain, NULL};
            if (norm.gain) normalize(norm, head, head, job.size, eps);
            FOR_VECTORS(d, count, 0, job.pairs,
                const vec first = load(head, d, count, false), second = load(head, job.pairs + d, count, false);
                const vec cosine = load(job.rope, position * job.pairs + d, count, false);
                const vec sine = load(job.rope, (job.capacity + position) * job.pairs + d, count, false);
                store(head, d, count, false, first * cosine - second * sine);
                store(head, job.pairs + d, count, false, second * cosine + first * sine);
            );
        }
        memcpy(job.keys + slot, head - job.size, job.size * sizeof(float));
        memcpy(job.values + slot, head, job.size * sizeof(float));
    }
}

// One query head of one sequence.
static void attention_task(const void *context, int64_t index, void *scratch) {
    const Attention job = *(const Attention *)context;
    const int64_t group = index / job.queries, size = job.size, end = job.positions[group / job.groups] + 1;
    const int64_t length = min64(end, job.window), first = (group * job.capacity + end - length) * size;
    const float *query = job.qkv + (index + 2 * group) * size, *keys = job.keys + first, *values = job.values + first;
    const float scale = 1 / sqrtf(size);
    float *scores = scratch, top = -INFINITY;
    for (int64_t t = 0; t < length; t++) {
        vec sum = splat(0);
        FOR_VECTORS(d, count, 0, size,
            __builtin_prefetch(keys + (t + 8) * size + d);
            __builtin_prefetch(values + t * size + d, 0, 2);
            sum += load(query, d, count, false) * load(keys, t * size + d, count, false);
        );
        scores[t] = sum_of(sum) * scale;
        top = scores[t] > top ? scores[t] : top;
    }
    vec total = splat(0);
    FOR_VECTORS(t, count, 0, length,
        // Weights below e^-40 become zero, before their products turn into slow denormal numbers.
        const vec below = first_lanes(count, load(scores, t, count, false) - top, -INFINITY);
        const vec power = choose(below < -40.0f, splat(0), exponential(below));
        store(scores, t, count, false, power);
        total += power;
    );
    const float gain = 1 / sum_of(total);
    FOR_VECTORS(d, count, 0, size,
        vec sums[4] = {0};
        int64_t t = 0;
        for (; t + 4 <= length; t += 4)
            UNROLL for (int n = 0; n < 4; n++) sums[n] += scores[t + n] * load(values, (t + n) * size + d, count, false);
        for (; t < length; t++) sums[0] += scores[t] * load(values, t * size + d, count, false);
        store(job.out, index * size + d, count, false, (sums[0] + sums[1] + sums[2] + sums[3]) * gain);
    );
}

// `inputs` is the rows' tokens and then their positions. `bf16` is the type of both embedding tables.
EXPORT int decode(const Decoder *decoder, const int64_t *inputs, const void *embedding, const void *learned_positions,
                  int64_t bf16, const float *rope, float *cache, float *logits, int64_t rows, int64_t layers,
                  int64_t heads, int64_t groups, int64_t size, int64_t pairs, int64_t capacity, int64_t window,
                  int64_t curve, double eps) {
    const int64_t width = decoder->head.inputs, inner = decoder->blocks->expand.outputs, *positions = inputs + rows;
    const int64_t wide = max64(inner, (heads + 2 * groups) * size), cached = rows * groups * capacity * size;
    float *stream = calloc(2 * rows * (width + wide), sizeof(float));
    if (!stream) return 1;
    float *x = stream + rows * width, *a = x + rows * width, *b = a + rows * wide;
    for (int64_t row = 0; row < rows; row++)
        FOR_VECTORS(i, count, 0, width,
            store(stream, row * width + i, count, false, load(embedding, inputs[row] * width + i, count, bf16));
            if (learned_positions)
                store(x, row * width + i, count, false, load(learned_positions, positions[row] * width + i, count, bf16));
        );
    int failed = 0;
    for (const Block *block = decoder->blocks; block < decoder->blocks + layers; block++, cache += 2 * cached) {
        const Attention job = {a, b, cache, cache + cached, rope, positions,
                               rows, groups, heads / groups, size, pairs, capacity, window};
        add_and_norm(block->attention_norm, stream, x, rows, width, eps);
        failed |= multiply(&block->qkv, x, a, rows, NO_ACTIVATION);
        extend_cache(job, block, eps);
        failed |= run_tasks(attention_task, &job, rows * heads, capacity * sizeof(float));
        failed |= multiply(&block->attention_out, b, x, rows, NO_ACTIVATION);
        add_and_norm(block->feed_forward_norm, stream, x, rows, width, eps);
        failed |= multiply(&block->expand, x, a, rows, NO_ACTIVATION);
        if (block->factor.panels) failed |= multiply(&block->factor, x, b, rows, NO_ACTIVATION);
        failed |= gate(a, block->factor.panels ? b : NULL, a, NULL, NULL, rows * inner, curve, false);
        failed |= multiply(&block->feed_forward_out, a, x, rows, NO_ACTIVATION);
    }
    add_and_norm(decoder->norm, stream, x, rows, width, eps);
    failed |= multiply(&decoder->head, x, logits, rows, NO_ACTIVATION);
    free(stream);
    return failed;
}
