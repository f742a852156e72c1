// The three matmuls of a linear layer in fp32 or bf16, for many rows. Sums and weight gradients are in fp32.
//
// All use one tile: six rows of A stay in the first-level cache while panels of B stream from the
// second. Every sum runs in the same order however the work is cut, so the threads change nothing.
// A term is a float, or in bf16 a pair. The weight is rounded to bf16 as it is packed.
#include "activation.h"
#include "matmul.h"
#include "tasks.h"

enum { DEPTH = 512, COPY_PITCH = DEPTH + 16 };  // The first is the most terms that a tile adds in one go.

// Copies [rows, width] of a matrix into panels of `panel` columns, with zeros to fill the last.
// With `in_pairs`, every two rows become one row of pairs.
INLINE void pack(float *packed, const void *matrix, const bool is_bf16, int64_t stride, int64_t rows, int64_t width,
                 const int panel, const bool in_pairs) {
    const int64_t depth = in_pairs ? ceil_div(rows, 2) : rows;
    for (int64_t k = 0, row = 0; k < depth; k++, row += 1 + in_pairs) {
        const bool has_second = in_pairs && row + 1 < rows;
#define TERMS(j, count, row) load(matrix, (row) * stride + (j), count, is_bf16)
#define COPY(to, j, count)                                                                        \
    const vec first = TERMS(j, count, row), second = has_second ? TERMS(j, count, row + 1) : splat(0); \
    store(to, 0, LANES, false, !in_pairs ? first : is_bf16 ? paired(first, second) : round_and_pair(first, second))
        for (int64_t j = 0; j < width; j += panel) {
            float *to = packed + j * depth + k * panel;
            UNROLL for (int n = 0; n <= in_pairs; n++) UNROLL for (int column = 0; column < panel; column += 16 << is_bf16)
                __builtin_prefetch(element(matrix, (row + 4 + 4 * in_pairs + n) * stride + j + column, is_bf16));
            if (j + panel <= width) {
                UNROLL for (int v = 0; v < panel; v += LANES) { COPY(to + v, j + v, LANES); }
            } else {
                UNROLL for (int v = 0; v < panel; v += LANES) store(to, v, LANES, false, splat(0));
                FOR_VECTORS(at, count, j, width, COPY(to + at - j, at, count););
            }
        }
#undef COPY
#undef TERMS
    }
}

// out = a weight (+ bias), or a weight^T: a layer's input gradient, or its output.

typedef struct {
    const float *a;
    const void *weight;
    const float *bias;
    void *out;
    float *panels;
    int64_t rows, inputs, columns, row_step;  // rows of `a` begin `row_step` terms apart, and may overlap
    int64_t out_step;
    bool transposed;
    int64_t activation;
    bool bf16, has_bf16_weight, has_fp32_out;
    float *sums;  // [rows, columns]: those of a bf16 output between two stretches of terms
    Cuts cuts;
    int64_t rows_ahead;
} ProductJob;

INLINE int64_t depth_of(const ProductJob *job) { return ceil_div(job->inputs, 1 + job->bf16); }

// Packs a panel of a weight whose rows are the panel's columns, by way of squares that stay in the cache.
static void pack_transposed(const ProductJob *job, float *panel, int64_t first, int64_t k, int64_t depth) {
    enum { SIDE = 64 };
    const bool bf16 = job->bf16, is_bf16 = job->has_bf16_weight;
    const int64_t inputs = job->inputs, end = min64(inputs, (k + depth) << bf16);
    float square[LANES][SIDE], turned[LANES][LANES];
    for (int64_t j = 0; j < PANEL; j += LANES)
        for (int64_t k0 = 0; k0 < depth; k0 += SIDE) {
            const int64_t begin = (k + k0) << bf16, length = min64(SIDE << bf16, end - begin);
            if (length < SIDE << bf16 || first + j + LANES > job->columns) memset(square, 0, sizeof square);
            for (int64_t n = 0; n < min64(LANES, job->columns - first - j); n++) {
                const int64_t row = (first + j + n) * inputs + begin;
                FOR_VECTORS(at, count, 0, length,
                    __builtin_prefetch(element(job->weight, row + LANES * inputs + at, is_bf16), 0, 2);
                    store(square[n], at, LANES, bf16, load(job->weight, row + at, count, is_bf16));
                );
            }
            const int64_t terms = min64(SIDE, depth - k0), whole = terms / LANES * LANES;
            transpose(panel + k0 * PANEL + j, PANEL, *square, SIDE, LANES, whole);
            if (whole < terms) transpose(*turned, LANES, *square + whole, SIDE, LANES, LANES);
            for (int64_t n = whole; n < terms; n++) memcpy(panel + (k0 + n) * PANEL + j, turned[n - whole], sizeof(vec));
        }
}

// Terms `k` to `k + depth` of the weight's columns from `first` on.
static void pack_part(const ProductJob *job, float *panels, int64_t first, int64_t width, int64_t k, int64_t depth) {
    const int64_t top = k << job->bf16, rows = min64(depth << job->bf16, job->inputs - top), stride = job->columns;
    const void *weight = element(job->weight, top * stride + first, job->has_bf16_weight);
    if (job->transposed)
        for (int64_t j = 0; j < width; j += PANEL) pack_transposed(job, panels + j * depth, first + j, k, depth);
    else if (job->has_bf16_weight) pack(panels, weight, true, stride, rows, width, PANEL, true);
    else if (job->bf16) pack(panels, weight, false, stride, rows, width, PANEL, true);
    else pack(panels, weight, false, stride, rows, width, PANEL, false);
}

enum { PACKED_DEPTH = 256 };  // terms of a panel in a task

static void pack_weight_task(const void *context, int64_t index, void *scratch) {
    (void)scratch;
    const ProductJob *job = context;
    const int64_t depth = depth_of(job), panels = ceil_div(job->columns, PANEL);
    const int64_t first = index % panels * PANEL, k = index / panels * PACKED_DEPTH;
    pack_part(job, job->panels + first * depth + k * PANEL, first, min64(PANEL, job->columns - first), k,
              min64(PACKED_DEPTH, depth - k));
}

static int pack_weight(const ProductJob *job) {
    return run_tasks(pack_weight_task, job, ceil_div(job->columns, PANEL) * ceil_div(depth_of(job), PACKED_DEPTH), 0);
}

INLINE int64_t stretch_of(int64_t depth) { return ceil_div(depth, ceil_div(depth, DEPTH)); }
INLINE int64_t block_of(int64_t depth) { return max64(1, BLOCK_BYTES / (stretch_of(depth) * PANEL * 4)) * PANEL; }

// A single row, as in generation, waits only for the weight, so several panels stream in side by side.
enum { ABREAST = 4 };

static void multiply_row(float *c, const float *start, const float *a, const float *panels, int64_t pitch,
                         int64_t depth) {
    vec sums[ABREAST][VECTORS] = {0};
    for (int64_t k = 0; k < depth; k++)
        UNROLL for (int n = 0; n < ABREAST; n++) {
            const float *b = panels + (n * pitch + k) * PANEL;
            UNROLL for (int column = 0; column < PANEL; column += 16) __builtin_prefetch(b + 256 + column);
            UNROLL for (int v = 0; v < VECTORS; v++)
                sums[n][v] = add_product(sums[n][v], splat(a[k]), load(b, v * LANES, LANES, false));
        }
    UNROLL for (int v = 0; v < ABREAST * VECTORS; v++) {
        vec before = start ? load(start, v * LANES, LANES, false) : splat(0);
        store(c, v * LANES, LANES, false, before + sums[v / VECTORS][v % VECTORS]);
    }
}

// Leaves in `part` the columns that are too few for that.
static void take_single_row(const ProductJob *job, Part *part) {
    const int64_t depth = job->inputs, stretch = stretch_of(depth), first = part->first;
    float *out = job->out;
    for (int64_t j = first; j + ABREAST * PANEL <= part->last; j += ABREAST * PANEL, part->first = j)
        for (int64_t k = 0; k < depth; k += stretch)
            multiply_row(out + j, k ? out + j : job->bias ? job->bias + j : NULL, job->a + k,
                         job->panels + j * depth + k * PANEL, depth, min64(stretch, depth - k));
    activate_block(out + first, 0, 1, part->first - first, job->activation);
}

// Without `panels`, each block of the weight is packed into scratch space just before its use.
static void product_task(const void *context, int64_t index, void *scratch) {
    const ProductJob job = *(const ProductJob *)context;
    Part part = part_of(job.cuts, index, job.rows, job.columns);
    if (job.rows == 1 && job.panels && !job.bf16) take_single_row(&job, &part);
    const int64_t terms = depth_of(&job), stretch = stretch_of(terms), block = block_of(terms);
    const bool has_bf16_out = job.bf16 && !job.has_fp32_out;
    float *sums = has_bf16_out ? job.sums : job.out;
    // Short tasks fetch, at an even pace, the rows that their thread will probably take next. Others fetch their own.
    Prefetch later = {(const char *)(job.a + (part.top + job.rows_ahead) * job.row_step),
                      min64(64, ceil_div(ROWS * 16 * job.row_step, terms * ceil_div(job.columns, PANEL)))};
    for (int64_t k = 0; k < terms; k += stretch) {
        const int64_t depth = min64(stretch, terms - k);
        const bool is_last = k + depth == terms, bf16 = has_bf16_out && is_last;
        for (int64_t first = part.first; first < part.last; first += block) {
            const int64_t last = min64(first + block, part.last), pitch = job.panels ? terms : depth;
            const float *panels = job.panels ? job.panels + first * pitch + k * PANEL : scratch;
            if (!job.panels) pack_part(&job, scratch, first, last - first, k, depth);
            for (int64_t i = part.top; i < part.bottom; i += ROWS) {
                const float *a = job.a + i * job.row_step + k;
                const int64_t rows = min64(ROWS, part.bottom - i);
                for (int64_t j = first, n = 0; j < last; j += PANEL, n++) {
                    const int64_t at = i * job.out_step + j;
                    const Tile tile = {element(is_last ? job.out : sums, at, bf16), job.out_step, rows, job.columns - j,
                                       k ? sums + at : job.bias ? job.bias + j : NULL, k ? job.out_step : 0, bf16};
                    const Prefetch next_row = {(const char *)(a + (ROWS + n % ROWS) * job.row_step), 16};
                    const float *b = panels + (j - first) * pitch;
                    multiply_tile(job.bf16, &tile, a, job.row_step, 1, b, PANEL, depth, job.rows_ahead ? later : next_row);
                    later.at += depth / 4 * later.step;
                }
                if (is_last && job.activation)
                    activate_block(sums + i * job.out_step + first, job.out_step, rows, last - first, job.activation);
            }
        }
    }
}

// For a prepacked weight that comes from memory, whose next block the tiles take turns to fetch. The rows of A are
// copied, because at a step of a power of two they would evict each other from the cache.
static void streaming_task(const void *context, int64_t index, void *scratch) {
    const ProductJob job = *(const ProductJob *)context;
    Part part = part_of(job.cuts, index, job.rows, job.columns);
    if (job.rows == 1) take_single_row(&job, &part);
    const int64_t terms = job.inputs, stretch = stretch_of(terms), block = block_of(terms);
    const int64_t height = part.bottom - part.top, tiles = ceil_div(height, ROWS);
    float *a = scratch, *out = (float *)job.out + part.top * job.columns;
    for (int64_t k = 0; k < terms && part.first < part.last; k += stretch) {
        const int64_t depth = min64(stretch, terms - k), panel_bytes = depth * PANEL * 4;
        for (int64_t i = 0; i < height; i++)
            memcpy(a + i * COPY_PITCH, job.a + (part.top + i) * job.row_step + k, depth * sizeof(float));
        for (int64_t first = part.first; first < part.last; first += block) {
            const int64_t last = min64(first + block, part.last);
            const int64_t to_next = last < part.last ? block * terms : (part.first - first) * terms + depth * PANEL;
            for (int64_t i = 0; i < height; i += ROWS) {
                const int64_t rows = min64(ROWS, height - i);
                for (int64_t j = first; j < last; j += PANEL) {
                    float *c = out + i * job.columns + j;
                    const float *b = job.panels + j * terms + k * PANEL;
                    const Tile tile = {c, job.columns, rows, job.columns - j, k ? c : job.bias ? job.bias + j : NULL,
                                       k ? job.columns : 0};
                    const Prefetch ahead = {(const char *)(b + to_next) + i / ROWS * panel_bytes / tiles,
                                            min64(64, ceil_div(16 * PANEL, tiles))};
                    multiply_tile(false, &tile, a + i * COPY_PITCH, COPY_PITCH, 1, b, PANEL, depth, ahead);
                }
                if (k + depth == terms)
                    activate_block(out + i * job.columns + first, job.columns, rows, last - first, job.activation);
            }
        }
    }
}

static bool is_large(const ProductJob *job) { return depth_of(job) * job->columns > 1 << 19; }

// Short tasks balance best, but each reads the whole weight, which costs more once that leaves the cache.
static int64_t cut_into_tasks(ProductJob *job) {
    const int64_t longest = is_large(job) ? 240 : 96;
    job->cuts = cut_product(job->rows, job->columns, longest, thread_count());
    if (job->cuts.columns >= job->columns) job->rows_ahead = thread_count() * job->cuts.rows;
    return job->cuts.count;
}

// A large weight is never packed whole: each task takes a block of its columns through many rows.
static int plan(ProductJob *job) {
    if (job->bf16 && depth_of(job) > DEPTH && !(job->sums = allocate_floats(job->rows * job->columns))) return 1;
    if (!is_large(job)) {
        cut_into_tasks(job);
        return !(job->panels = allocate_floats(panel_floats(depth_of(job), job->columns))) || pack_weight(job);
    }
    const int64_t threads = thread_count(), blocks = ceil_div(job->columns, block_of(depth_of(job)));
    const int64_t across = blocks < threads ? blocks : ceil_div(blocks, threads) * threads;
    const int64_t down = max64(ceil_div(job->rows, 2048), threads / across);
    job->cuts = (Cuts){ceil_div(job->rows, down * ROWS) * ROWS, ceil_div(job->columns, across * PANEL) * PANEL, 0};
    job->cuts.count = ceil_div(job->rows, job->cuts.rows) * ceil_div(job->columns, job->cuts.columns);
    return 0;
}

// Rows of `x` begin `x_step` values apart, and may overlap. In bf16 that step is even, so a row with an odd number of
// inputs ends in one more, which is zero.
EXPORT int linear(const float *x, const void *weight, const float *bias, void *out, int64_t rows, int64_t inputs,
                  int64_t outputs, int64_t x_step, int64_t bf16, int64_t has_bf16_weight) {
    ProductJob job = {x, weight, bias, out, NULL, rows, inputs, outputs, x_step >> bf16, outputs, true,
                      .bf16 = bf16, .has_bf16_weight = has_bf16_weight};
    int failed = plan(&job) || run_tasks(product_task, &job, job.cuts.count, job.panels ? 0 : BLOCK_BYTES);
    free(job.panels), free(job.sums);
    return failed;
}

// Many products in fp32. The tasks are the parts of the first, then those of the second, and so on.
static void batched_task(const void *context, int64_t index, void *scratch) {
    ProductJob job = *(const ProductJob *)context;
    const int64_t n = index / job.cuts.count;
    job.a += n * job.rows * job.inputs, job.weight = element(job.weight, n * job.inputs * job.columns, false);
    job.out = element(job.out, n * job.rows * job.columns, false);
    product_task(&job, index % job.cuts.count, scratch);
}

EXPORT int batched_matmul(const float *a, const float *b, float *out, int64_t count, int64_t rows, int64_t inputs,
                          int64_t columns, int64_t is_b_transposed) {
    ProductJob job = {a, b, NULL, out, NULL, rows, inputs, columns, inputs, columns, is_b_transposed};
    job.cuts = cut_product(rows, columns, 2048, ceil_div(4 * thread_count(), count));
    return run_tasks(batched_task, &job, count * job.cuts.count, BLOCK_BYTES);
}

// The two halves of `linear` in fp32, for a weight that serves many matmuls.

EXPORT int arrange_panels(const float *weight, float *panels, int64_t inputs, int64_t outputs) {
    ProductJob job = {.weight = weight, .panels = panels, .inputs = inputs, .columns = outputs, .transposed = true};
    return pack_weight(&job);
}

EXPORT int panel_product(const float *x, float *panels, const float *bias, float *out, int64_t rows, int64_t outputs,
                         int64_t inputs, int64_t row_step, int64_t activation) {
    ProductJob job = {x, NULL, bias, out, panels, rows, inputs, outputs, row_step, outputs, true, activation};
    const int64_t tasks = cut_into_tasks(&job);
    if (!is_large(&job)) return run_tasks(product_task, &job, tasks, 0);
    return run_tasks(streaming_task, &job, tasks, job.cuts.rows * COPY_PITCH * sizeof(float));
}

void pack_panels(float *panels, const float *b, int64_t depth, int64_t columns, bool bf16) {
    const ProductJob job = {.weight = b, .inputs = depth, .columns = columns, .bf16 = bf16};
    pack_part(&job, panels, 0, columns, 0, depth_of(&job));
}

void multiply_panels(Strided out, Strided a, float *panels, int64_t rows, int64_t depth, int64_t columns, bool bf16) {
    ProductJob job = {a.at, NULL, NULL, out.at, panels, rows, depth, columns, a.step, out.step,
                      .bf16 = bf16, .has_fp32_out = true, .cuts = {rows, columns}};
    product_task(&job, 0, NULL);
}

// out = a^T b, summed over many frames: a layer's weight gradient.

typedef struct {
    const void *a, *b;
    float *out;
    int64_t frames, rows, columns, task_rows, task_columns, a_step, b_step;
    bool add, bf16;
    float *a_sums;  // [rows] of zeros, or NULL: the gradient of the bias
} CorrelationJob;

// Columns of the frames that are packed next. Each tile fetches one line of as many frames as it has time for.
typedef struct { const char *at; int64_t step, lines, done; } Upcoming;

INLINE Upcoming upcoming(const void *matrix, int64_t first, int64_t step, int64_t columns, const bool bf16) {
    return (Upcoming){element(matrix, first, bf16), step * (bf16 ? 2 : 4), ceil_div(columns, 16 << bf16), 0};
}

INLINE bool is_fetched(const Upcoming *next, const bool bf16) { return next->done == next->lines * (4 << bf16); }

INLINE Prefetch take_turn(Upcoming *next, const bool bf16) {
    const int64_t turn = next->done++, turns = 4 << bf16;
    return (Prefetch){next->at + turn % turns * (FRAMES / 4) * next->step + turn / turns * 64, next->step};
}

INLINE void add_sums(float *sums, const float *strip, int64_t depth, int64_t height, const bool bf16) {
    vec totals[STRIP / LANES] = {0};
    for (int64_t k = 0; k < depth; k++)
        UNROLL for (int v = 0; v < STRIP / LANES; v++) {
            const vec terms = load(strip, k * STRIP + v * LANES, LANES, false);
            totals[v] += bf16 ? first_of(terms) + second_of(terms) : terms;
        }
    FOR_VECTORS(at, count, 0, height, add_to(sums, at, count, totals[at / LANES]););
}

INLINE void correlate(const CorrelationJob job, int64_t index, float *strip, const bool bf16) {
    const int64_t across = ceil_div(job.columns, job.task_columns), most = FRAMES << bf16;
    const int64_t first_row = index / across * job.task_rows, last_row = min64(job.rows, first_row + job.task_rows);
    const int64_t first = index % across * job.task_columns, width = min64(job.task_columns, job.columns - first);
    float *panels = strip + FRAMES * STRIP;
    for (int64_t t = 0; t < job.frames; t += most) {
        const int64_t frames = min64(most, job.frames - t), depth = ceil_div(frames, 1 + bf16);
        pack(panels, element(job.b, t * job.b_step + first, bf16), bf16, job.b_step, frames, width, PANEL, bf16);
        Upcoming next_b = upcoming(job.b, (t + most) * job.b_step + first, job.b_step, t + most < job.frames ? width : 0, bf16);
        for (int64_t top = first_row; top < last_row; top += STRIP) {
            const int64_t height = min64(STRIP, last_row - top);
            pack(strip, element(job.a, t * job.a_step + top, bf16), bf16, job.a_step, frames, height, STRIP, bf16);
            if (job.a_sums && !first) add_sums(job.a_sums + top, strip, depth, height, bf16);
            const int64_t next = top + STRIP < last_row ? t * job.a_step + top + STRIP : (t + most) * job.a_step + first_row;
            Upcoming next_a = upcoming(job.a, next, job.a_step, STRIP, bf16);
            for (int64_t i = top; i < top + height; i += ROWS)
                for (int64_t j = 0; j < width; j += PANEL) {
                    float *c = job.out + i * job.columns + first + j;
                    const Tile tile = {c, job.columns, last_row - i, width - j, t || job.add ? c : NULL, job.columns};
                    const Prefetch ahead = !is_fetched(&next_a, bf16) ? take_turn(&next_a, bf16)
                                         : !is_fetched(&next_b, bf16) ? take_turn(&next_b, bf16) : (Prefetch){(char *)c};
                    multiply_tile(bf16, &tile, strip + i - top, 1, STRIP, panels + j * depth, PANEL, depth, ahead);
                }
        }
    }
}

static void correlation_task(const void *context, int64_t index, void *scratch) {
    const CorrelationJob *job = context;
    if (job->bf16) correlate(*job, index, scratch, true);
    else correlate(*job, index, scratch, false);
}

void add_correlation(float *out, Strided a, Strided b, int64_t frames, int64_t rows, int64_t columns, bool bf16,
                     void *scratch) {
    CorrelationJob job = {a.at, b.at, out, frames, rows, columns, rows, WIDEST, a.step << bf16, b.step << bf16, true, bf16};
    for (int64_t block = 0; block * WIDEST < columns; block++) correlation_task(&job, block, scratch);
}

// The weight gradient's few long tasks go first, and the input gradient's short ones fill in behind them.

typedef struct {
    CorrelationJob weight;
    ProductJob input;
    int64_t weight_tasks;
} BackwardJob;

static void backward_task(const void *context, int64_t index, void *scratch) {
    const BackwardJob *job = context;
    if (index < job->weight_tasks) correlation_task(&job->weight, index, scratch);
    else product_task(&job->input, index - job->weight_tasks, scratch);
}

// Any gradient may be NULL, but that of the bias only comes with that of the weight. `grad` and `x` are laid out as in `linear`.
EXPORT int linear_backward(const float *grad, const void *x, const void *weight, void *x_grad, float *weight_grad,
                           float *bias_grad, int64_t rows, int64_t inputs, int64_t outputs, int64_t x_step, int64_t bf16,
                           int64_t has_bf16_weight) {
    if (bias_grad) memset(bias_grad, 0, outputs * sizeof(float));
    int64_t across = ceil_div(inputs, WIDEST), down = 1;
    while (across * down < thread_count()) outputs / down >= inputs / across ? down++ : across++;
    const int64_t task_rows = ceil_div(outputs, down * ROWS) * ROWS;
    const int64_t task_columns = ceil_div(inputs, across * PANEL) * PANEL;
    const int64_t grad_terms = ceil_div(outputs, 1 + bf16);
    BackwardJob job = {
        {grad, x, weight_grad, rows, outputs, inputs, task_rows, task_columns, grad_terms << bf16, x_step, false, bf16, bias_grad},
        {grad, weight, NULL, x_grad, NULL, rows, outputs, inputs, grad_terms, inputs, .bf16 = bf16, .has_bf16_weight = has_bf16_weight},
        weight_grad ? ceil_div(outputs, task_rows) * ceil_div(inputs, task_columns) : 0};
    int failed = (x_grad && plan(&job.input))
              || run_tasks(backward_task, &job, job.weight_tasks + job.input.cuts.count, CORRELATION_BYTES);
    free(job.input.panels), free(job.input.sums);
    return failed;
}
