// An optimizer's passes over all weights, in pieces that the threads share.
#include <math.h>

#include "tasks.h"
#include "vector.h"

enum { PIECE = 1 << 15 };  // values

typedef struct { int64_t tensor, begin, end; } Piece;

// Returns the number of pieces, and lists them unless `pieces` is NULL.
static int64_t cut_into_pieces(Piece *pieces, const int64_t *sizes, int64_t tensors) {
    int64_t count = 0;
    for (int64_t n = 0; n < tensors; n++)
        for (int64_t begin = 0; begin < sizes[n]; begin += PIECE, count++)
            if (pieces) pieces[count] = (Piece){n, begin, min64(sizes[n], begin + PIECE)};
    return count;
}

typedef struct {
    const float *const *grads;
    float *const *weights, *const *momenta;
    const float *factors;
    float beta, decay, lr;
    Piece *pieces;
    float *squares;  // each piece's sum
} Job;

static void squares_task(const void *context, int64_t index, void *scratch) {
    (void)scratch;
    const Job *job = context;
    const Piece piece = job->pieces[index];
    const float *values = job->grads[piece.tensor];
    vec sum = splat(0);
    FOR_VECTORS(at, count, piece.begin, piece.end, const vec value = load(values, at, count, false); sum += value * value;);
    job->squares[index] = sum_of(sum);
}

EXPORT int gradient_norms(const float *const *grads, float *norms, const int64_t *sizes, int64_t tensors) {
    const int64_t count = cut_into_pieces(NULL, sizes, tensors);
    Job job = {grads, .pieces = malloc((count + 1) * sizeof(Piece)), .squares = allocate_floats(count)};
    const int failed = !job.pieces || !job.squares
                    || run_tasks(squares_task, &job, cut_into_pieces(job.pieces, sizes, tensors), 0);
    for (int64_t n = 0, index = 0; !failed && n < tensors; n++) {
        double sum = 0;
        for (; index < count && job.pieces[index].tensor == n; index++) sum += job.squares[index];
        norms[n] = sqrt(sum);
    }
    free(job.pieces), free(job.squares);
    return failed;
}

static void momentum_task(const void *context, int64_t index, void *scratch) {
    (void)scratch;
    const Job job = *(const Job *)context;
    const Piece piece = job.pieces[index];
    const float *grads = job.grads[piece.tensor], factor = job.factors[piece.tensor];
    float *weights = job.weights[piece.tensor], *momenta = job.momenta[piece.tensor];
    FOR_VECTORS(at, count, piece.begin, piece.end,
        const vec weight = load(weights, at, count, false);
        const vec momentum = job.beta * load(momenta, at, count, false) + factor * load(grads, at, count, false) + job.decay * weight;
        store(momenta, at, count, false, momentum);
        store(weights, at, count, false, weight - job.lr * momentum);
    );
}

EXPORT int scaled_momentum_step(const float *factors, float *const *weights, const float *const *grads,
                                float *const *momenta, double beta, double decay, double lr, const int64_t *sizes,
                                int64_t tensors) {
    Job job = {grads, weights, momenta, factors, beta, decay, lr, malloc((cut_into_pieces(NULL, sizes, tensors) + 1) * sizeof(Piece))};
    const int failed = !job.pieces || run_tasks(momentum_task, &job, cut_into_pieces(job.pieces, sizes, tensors), 0);
    free(job.pieces);
    return failed;
}
