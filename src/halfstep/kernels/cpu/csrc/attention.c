// Multi-head attention within each utterance of a packed batch, with optional relative positions:
//     score[i, j] = ((q[i] + content_bias) . k[j] + (q[i] + position_bias) . position[i - j]) / sqrt(size)
//
// One head of one utterance is copied to scratch space in fp32, and its queries go by in blocks. No
// [frames, frames] matrix is ever stored: the backward pass computes the probabilities again.
// With `in_pairs`, each factor of a matmul is rounded and paired along the axis that is summed over.
#include <math.h>

#include "dropout.h"
#include "tasks.h"
#include "tile.h"

enum {
    BLOCK = 48,  // queries at a time
    GROUP = 4,   // of them go through each step of the softmax together, so that their waits for a row's total overlap
    AHEAD = 16,  // rows that are prefetched
};

typedef struct {
    const void *qkv;         // [frames, 3, heads, size]
    const float *positions;  // [2 * longest - 1, heads, size], from distance longest - 1 down; or NULL
    const float *biases;     // [2, heads, size]: content, then position
    void *out;               // [frames, heads, size]; in the backward pass its gradient, which is only read
    void *qkv_grad;          // from here on, backward only
    float *position_grads, *bias_grads;  // [parts, ...], to be summed over the parts
    const int64_t *offsets;
    int64_t utterances, heads, size, longest, parts;
    int64_t left, right, chunk;  // the context
    Dropout dropout;
    bool bf16, in_pairs;
} Job;

typedef struct { float *at; int64_t row, column; } Matrix;  // with the steps between rows and columns

INLINE Matrix from(Matrix m, int64_t row, int64_t column) {
    return (Matrix){m.at + row * m.row + column * m.column, m.row, m.column};
}

INLINE Matrix transposed(Matrix m) { return (Matrix){m.at, m.column, m.row}; }

// Row i of `to` pairs rows 2 i and 2 i + 1 of `m`, which may be the same matrix.
static void pair_rows(Matrix to, Matrix m, int64_t rows, int64_t columns) {
    for (int64_t i = 0; i < rows; i += 2)
        for (int64_t j = 0; j < columns; j += LANES) {
            const vec second = i + 1 < rows ? load(m.at, (i + 1) * m.row + j, LANES, false) : splat(0);
            store(to.at, i / 2 * to.row + j, LANES, false, round_and_pair(load(m.at, i * m.row + j, LANES, false), second));
        }
}

// Turns [depth, columns] of a matrix into a right factor for `multiply`, in place.
INLINE void to_right_factor(const Job *job, Matrix m, int64_t depth, int64_t columns) {
    if (job->in_pairs) pair_rows(m, m, depth, columns);
}

// Returns [rows, depth] of a matrix as a left factor for `multiply`, which in pairs is a copy in `spare`.
static Matrix left_factor(const Job *job, Matrix spare, Matrix m, int64_t rows, int64_t depth) {
    if (!job->in_pairs) return m;
    if (m.column != 1) return pair_rows(spare, transposed(m), depth, rows), transposed(spare);
    for (int64_t i = 0; i < rows; i++)
        FOR_VECTORS(k, count, 0, depth, store(spare.at + i * spare.row, k, LANES, true, load(m.at, i * m.row + k, count, false)););
    return spare;
}

// c (+)= a b. The rows of b and c are contiguous, and have room for columns up to a whole PANEL.
static void multiply(const Job *job, Matrix c, Matrix a, Matrix b, int64_t rows, int64_t columns, int64_t depth, bool add) {
    for (int64_t j = 0; j < columns; j += PANEL)
        for (int64_t i = 0; i < rows; i += ROWS) {
            float *to = from(c, i, j).at, *left = from(a, i, 0).at;
            const int64_t whole_vectors = max64(2, ceil_div(columns - j, LANES)) * LANES;
            const Tile tile = {to, c.row, rows - i, whole_vectors, add ? to : NULL, c.row};
            multiply_tile(job->in_pairs, &tile, left, a.row, a.column, b.at + j, b.row, ceil_div(depth, 1 + job->in_pairs), (Prefetch){(char *)to});
        }
}

typedef struct {
    Matrix k, v, k_t, v_t, positions, positions_t;   // of the whole utterance; `_t` is transposed
    Matrix k_grad, v_grad, position_grad;
    Matrix content_q, position_q, out, q_grad;       // of a block of queries
    Matrix probabilities, weights, by_distance, spare;
    Matrix kept;                                     // of a group: the weights after dropout
    int64_t floats;
} Scratch;

static Scratch lay_out(const Job *job, float *memory) {
    const int64_t size = ceil_div(job->size, PANEL) * PANEL, frames = job->longest, distances = job->positions ? 2 * frames : 0;
    int64_t used = 0;
    // Rows along time get an odd number of cache lines, so that they do not share cache sets.
#define TAKE(rows, pitch) \
    (used += (rows) * (pitch), (Matrix){memory ? memory + used - (rows) * (pitch) : NULL, pitch, 1})
#define TIME(count) ((ceil_div((count) + PANEL, 16) | 1) * 16)
    Scratch s = {0};
    s.k = TAKE(frames, size), s.v = TAKE(frames, size), s.positions = TAKE(distances, size);
    s.k_t = TAKE(size, TIME(frames)), s.positions_t = TAKE(size, TIME(distances));
    s.content_q = TAKE(BLOCK, size), s.position_q = TAKE(BLOCK, size), s.out = TAKE(BLOCK, size);
    s.probabilities = TAKE(BLOCK, TIME(frames)), s.by_distance = TAKE(distances ? BLOCK : 0, TIME(frames + BLOCK + 1));
    if (job->in_pairs) s.spare = TAKE(BLOCK, TIME(max64(size, frames + BLOCK + 1)));
    if (job->qkv_grad) {
        s.k_grad = TAKE(frames, size), s.v_grad = TAKE(frames, size), s.position_grad = TAKE(distances, size);
        s.v_t = TAKE(size, TIME(frames)), s.q_grad = TAKE(BLOCK, size), s.weights = TAKE(BLOCK, TIME(frames));
        s.kept = TAKE(GROUP, TIME(frames));
    }
#undef TAKE
#undef TIME
    s.floats = used;
    return s;
}

// to = (rows of `source` + bias) * gain.
static void read_rows(Matrix to, const void *source, int64_t start, int64_t step, int64_t rows, int64_t size,
                      const float *bias, float gain, bool bf16) {
    for (int64_t i = 0; i < rows; i++)
        FOR_VECTORS(d, count, 0, size,
            __builtin_prefetch((const char *)source + (start + (i + AHEAD) * step + d) * (bf16 ? 2 : 4));
            vec values = load(source, start + i * step + d, count, bf16);
            if (bias) values += load(bias, d, count, false);
            store(to.at, i * to.row + d, LANES, false, values * gain);
        );
}

static void write_rows(Matrix m, void *target, int64_t start, int64_t step, int64_t rows, int64_t size, bool bf16) {
    for (int64_t i = 0; i < rows; i++)
        FOR_VECTORS(d, count, 0, size,
            __builtin_prefetch((char *)target + (start + (i + AHEAD) * step + d) * (bf16 ? 2 : 4), 1);
            store(target, start + i * step + d, count, bf16, load(m.at, i * m.row + d, LANES, false));
        );
}

static void transpose_to_right_factor(const Job *job, Matrix to, Matrix m, int64_t rows) {
    transpose(to.at, to.row, m.at, m.row, rows, job->size);
    to_right_factor(job, to, job->size, rows);
}

// Adds gain times the rows of m to those of `target`. With a step of 0, that sums them.
static void add_rows(Matrix m, float *target, int64_t step, int64_t rows, int64_t size, float gain) {
    for (int64_t i = 0; i < rows; i++)
        FOR_VECTORS(d, count, 0, size,
            add_to(target, i * step + d, count, gain * load(m.at, i * m.row + d, LANES, false));
        );
}

// A query's gradient does not depend on what all keys share, since its scores' gradients sum to zero. Once those are
// rounded they no longer do, and a large bias of the keys would swamp it.
static void subtract_mean(Matrix keys, int64_t frames, int64_t size, float *spare) {
    memset(spare, 0, size * sizeof(float));
    add_rows(keys, spare, 0, frames, size, -1.0f / frames);
    read_rows(keys, keys.at, 0, keys.row, frames, size, spare, 1, false);
}

typedef struct { int64_t begin, end; } Range;

INLINE Range seen_by(const Job *job, int64_t query, int64_t frames) {
    const int64_t start = query - query % job->chunk;
    return (Range){max64(0, start - job->left), min64(frames, start + job->chunk + job->right)};
}

// A block of queries, from `top` on, with its `keys` from `base` on.
// Query i and key j of it meet at column j + corner - i of `by_distance`.
typedef struct { int64_t first, frames, head, top, base, keys, corner; } Block;

// Adds `extra` to the scores that are `seen`, sets the others of their vectors to minus infinity, and returns the largest.
INLINE float mask_scores(float *scores, const float *extra, Range seen) {
    vec top = splat(-INFINITY);
    for (int64_t j = seen.begin / LANES * LANES; j < seen.end; j += LANES) {
        vec score = load(scores, j, LANES, false);
        if (extra) score += load(extra, j, LANES, false);
        if (j < seen.begin || j + LANES > seen.end)
            score = choose(lane_numbers() + (uint32_t)(j - seen.begin) < (uint32_t)(seen.end - seen.begin), score, splat(-INFINITY));
        store(scores, j, LANES, false, score);
        top = larger(top, score);
    }
    return largest_of(top);
}

// Turns some queries' scores into their weights after dropout, and in the backward pass the gradients of those weights
// into the scores'. The next matmul's left factor, which is the last of these, goes to `spare` if it is in pairs.
INLINE void softmax(const Job *job, const Scratch *s, const Block b, int64_t from_row, int64_t count, const bool backward,
                    const bool in_pairs) {
    const Dropout dropout = job->dropout;
    const bool relative = job->positions;
    Range seen[GROUP];
    float shifts[GROUP], gains[GROUP], means[GROUP];
#define FOR_ROWS for (int64_t n = 0, i = from_row; n < count; n++, i++)
#define ROW(matrix) from(s->matrix, i, 0).at
    FOR_ROWS {
        const Range keys = seen_by(job, b.top + i, b.frames), own = {keys.begin - b.base, keys.end - b.base};
        shifts[n] = mask_scores(ROW(probabilities), relative ? ROW(by_distance) + b.corner - i : NULL, own);
        seen[n] = (Range){own.begin / LANES * LANES, own.end};
    }
    FOR_ROWS {
        const uint32_t key = row_key(dropout, (b.first + b.top + i) * job->heads + b.head);
        float *scores = ROW(probabilities), *grads = ROW(weights), *kept = backward ? from(s->kept, n, 0).at : scores;
        const float shift = shifts[n];
        vec sum = splat(0), total = splat(0);
        for (int64_t j = seen[n].begin, end = seen[n].end; j < end; j += LANES) {
            const vec term = softmax_term(load(scores, j, LANES, false) - shift, in_pairs);
            const vec weight = drop(term, dropout, key, b.base + j);
            store(kept, j, LANES, false, weight), sum += term;
            if (!backward) continue;
            const vec product = choose(term == 0.0f, splat(0), weight * load(grads, j, LANES, false));  // padding may be NaN
            store(scores, j, LANES, false, term), store(grads, j, LANES, false, product), total += product;
        }
        gains[n] = 1 / sum_of(sum), means[n] = backward ? sum_of(total) * gains[n] : 0;
    }
    FOR_ROWS {
        float *scores = ROW(probabilities), *grads = ROW(weights), *kept = backward ? from(s->kept, n, 0).at : scores;
        float *diagonal = ROW(by_distance) + b.corner - i, *factor = in_pairs ? ROW(spare) : scores;
        const float gain = gains[n], mean = means[n];
        const Range own = seen[n];
        if (backward && relative) memset(ROW(by_distance), 0, (b.keys + b.corner) * sizeof(float));
        for (int64_t j = 0; j < b.keys; j += LANES) {
            const bool is_seen = j >= own.begin && j < own.end;
            const vec weight = is_seen ? gain * load(kept, j, LANES, false) : splat(0);
            if (!backward) { store(factor, j, LANES, in_pairs, weight); continue; }
            const vec grad = is_seen ? gain * (load(grads, j, LANES, false) - mean * load(scores, j, LANES, false)) : splat(0);
            store(scores, j, LANES, false, weight), store(grads, j, LANES, false, grad);
            if (in_pairs) store(factor, j, LANES, true, grad);
            if (relative) store(diagonal, j, LANES, false, grad);
        }
    }
#undef ROW
#undef FOR_ROWS
}

static __attribute__((noinline)) void softmax_group(const Job *job, const Scratch *s, const Block *b, int64_t i, int64_t count) {
    if (job->qkv_grad) job->in_pairs ? softmax(job, s, *b, i, count, true, true) : softmax(job, s, *b, i, count, true, false);
    else job->in_pairs ? softmax(job, s, *b, i, count, false, true) : softmax(job, s, *b, i, count, false, false);
}

// Fetches what a head will read of these frames. Its rows lie too far apart for the hardware to follow.
INLINE void prefetch_frames(const Job *job, int64_t head, int64_t begin, int64_t end) {
    const int64_t bytes = job->size * (job->bf16 ? 2 : 4), width = job->heads * bytes;
    for (int64_t t = begin; t < end; t++)
        for (int n = 0; n < 3 + !!job->qkv_grad; n++) {
            const char *row = (n < 3 ? (char *)job->qkv + (3 * t + n) * width : (char *)job->out + t * width) + head * bytes;
            for (int64_t at = -(int64_t)((uintptr_t)row % 64); at < bytes; at += 64) __builtin_prefetch(row + at, 0, 2);
        }
}

#define LEFT(m, rows, depth) left_factor(job, s.spare, m, rows, depth)

static void attend(const Job *job, Scratch s, int64_t head, int64_t utterance, float *bias_grads) {
    const int64_t size = job->size, width = job->heads * size, own = head * size;
    const int64_t first = job->offsets[utterance], frames = job->offsets[utterance + 1] - first;
    const bool backward = job->qkv_grad, relative = job->positions, bf16 = job->bf16, in_pairs = job->in_pairs;
    const float scale = 1 / sqrtf(size);
    const int64_t q_start = first * 3 * width + own, step = 3 * width;
    // The softmax fetches the task's next utterance, at a pace of so many 2^-16 of its frames for each of this one's.
    const int64_t later = min64(utterance + job->parts, job->utterances), next = job->offsets[later];
    const int64_t pace = later < job->utterances ? ((job->offsets[later + 1] - next) << 16) / max64(frames, 1) : 0;
    read_rows(s.k, job->qkv, q_start + width, step, frames, size, NULL, 1, bf16);
    read_rows(s.v, job->qkv, q_start + 2 * width, step, frames, size, NULL, 1, bf16);
    transpose_to_right_factor(job, s.k_t, s.k, frames);
    if (backward) transpose_to_right_factor(job, s.v_t, s.v, frames);
    if (backward && in_pairs) subtract_mean(s.k, frames, size, s.q_grad.at);
    to_right_factor(job, backward ? s.k : s.v, frames, size);
    if (backward) {
        memset(s.k_grad.at, 0, frames * s.k_grad.row * sizeof(float));
        memset(s.v_grad.at, 0, frames * s.v_grad.row * sizeof(float));
    }

    for (int64_t top = 0; top < frames; top += BLOCK) {
        // The first key and the first distance are even, so that they begin a pair.
        const int64_t rows = min64(BLOCK, frames - top), base = seen_by(job, top, frames).begin & ~1;
        const int64_t keys = seen_by(job, top + rows - 1, frames).end - base, at = q_start + top * step;
        const int64_t needed = job->longest - 1 - (top + rows - 1) + base, farthest = needed & ~1;
        const int64_t corner = needed - farthest + rows - 1, distances = keys + corner;
        read_rows(s.content_q, job->qkv, at, step, rows, size, relative ? job->biases + own : NULL, scale, bf16);
        multiply(job, s.probabilities, LEFT(s.content_q, rows, size), from(s.k_t, 0, base), rows, keys, size, false);
        if (relative) {
            read_rows(s.position_q, job->qkv, at, step, rows, size, job->biases + width + own, scale, bf16);
            const Matrix position_q = LEFT(s.position_q, rows, size);
            for (int64_t i = 0; i < rows; i += ROWS) {
                const int64_t count = min64(ROWS, rows - i), column = corner + 1 - i - count;
                multiply(job, from(s.by_distance, i, column), from(position_q, i, 0),
                         from(s.positions_t, 0, farthest + column), count, keys + count - 1, size, false);
            }
        }
        if (backward) {
            read_rows(s.out, job->out, (first + top) * width + own, width, rows, size, NULL, 1, bf16);
            multiply(job, s.weights, LEFT(s.out, rows, size), from(s.v_t, 0, base), rows, keys, size, false);
        }

        const Block block = {first, frames, head, top, base, keys, corner};
        for (int64_t i = 0, count; i < rows; i += count) {
            count = min64(GROUP, rows - i);
            prefetch_frames(job, head, next + ((top + i) * pace >> 16), next + ((top + i + count) * pace >> 16));
            softmax_group(job, &s, &block, i, count);
        }

        if (!backward) {
            multiply(job, s.out, in_pairs ? s.spare : s.probabilities, from(s.v, base >> in_pairs, 0), rows, size, keys, false);
            write_rows(s.out, job->out, (first + top) * width + own, width, rows, size, bf16);
            continue;
        }
        multiply(job, s.q_grad, in_pairs ? s.spare : s.weights, from(s.k, base >> in_pairs, 0), rows, size, keys, false);
        to_right_factor(job, s.out, rows, size), to_right_factor(job, s.content_q, rows, size);
        multiply(job, from(s.v_grad, base, 0), LEFT(transposed(s.probabilities), keys, rows), s.out, keys, size, rows, true);
        multiply(job, from(s.k_grad, base, 0), LEFT(transposed(s.weights), keys, rows), s.content_q, keys, size, rows, true);
        if (relative) {
            to_right_factor(job, s.position_q, rows, size);
            multiply(job, from(s.position_grad, farthest, 0), LEFT(transposed(s.by_distance), distances, rows),
                     s.position_q, distances, size, rows, true);
            multiply(job, s.out, LEFT(s.by_distance, rows, distances), from(s.positions, farthest >> in_pairs, 0), rows, size,
                     distances, false);
            add_rows(s.q_grad, bias_grads + own, 0, rows, size, scale);
            add_rows(s.out, bias_grads + width + own, 0, rows, size, scale);
            add_rows(s.out, s.q_grad.at, s.q_grad.row, rows, size, 1);
        }
        read_rows(s.q_grad, s.q_grad.at, 0, s.q_grad.row, rows, size, NULL, scale, false);
        write_rows(s.q_grad, job->qkv_grad, at, step, rows, size, bf16);
    }
    if (backward) {
        write_rows(s.k_grad, job->qkv_grad, q_start + width, step, frames, size, bf16);
        write_rows(s.v_grad, job->qkv_grad, q_start + 2 * width, step, frames, size, bf16);
    }
}

// One head of every `parts`-th utterance.
static void attention_task(const void *context, int64_t index, void *scratch) {
    const Job *job = context;
    const int64_t head = index % job->heads, part = index / job->heads, size = job->size, width = job->heads * size;
    const int64_t distances = 2 * job->longest - 1;
    const Scratch s = lay_out(job, scratch);
    // Padding columns are computed and never used. They are zeroed, since denormal garbage would be slow.
    memset(scratch, 0, s.floats * sizeof(float));
    if (job->positions) {
        read_rows(s.positions, job->positions, head * size, width, distances, size, NULL, 1, false);
        transpose_to_right_factor(job, s.positions_t, s.positions, distances);
        to_right_factor(job, s.positions, distances, size);
    }
    const bool has_position_grads = job->positions && job->qkv_grad;
    for (int n = 0; has_position_grads && n < 2; n++) memset(job->bias_grads + (2 * part + n) * width + head * size, 0, size * sizeof(float));
    for (int64_t u = part; u < job->utterances; u += job->parts)
        attend(job, s, head, u, has_position_grads ? job->bias_grads + part * 2 * width : NULL);
    if (has_position_grads)
        write_rows(s.position_grad, job->position_grads, part * distances * width + head * size, width, distances, size, false);
}

// With `qkv_grad` this is the backward pass.
EXPORT int attention(const void *qkv, const float *positions, const float *biases, void *out, void *qkv_grad,
                     float *position_grads, float *bias_grads, const int64_t *offsets, int64_t utterances,
                     int64_t heads, int64_t size, int64_t longest, int64_t parts, int64_t left, int64_t right,
                     int64_t chunk, double dropout, int64_t seed, int64_t bf16, int64_t in_pairs) {
    const int64_t width = heads * size, position_floats = (2 * longest - 1) * width;
    float *partial = allocate_floats(position_grads ? parts * (position_floats + 2 * width) : 0);
    Job job = {qkv, positions, biases, out, qkv_grad, partial, partial + parts * position_floats, offsets, utterances, heads, size,
               longest, parts, left, right, chunk, make_dropout(dropout, seed), bf16, in_pairs};
    const int failed = !partial || run_tasks(attention_task, &job, parts * heads, lay_out(&job, NULL).floats * sizeof(float));
    if (!failed && position_grads)
        sum_parts(position_grads, job.position_grads, parts, position_floats), sum_parts(bias_grads, job.bias_grads, parts, 2 * width);
    free(partial);
    return failed;
}
