#include "tasks.h"

#include <stdatomic.h>

#include "vector.h"

// From PyTorch's stable C interface. They arrive as pointers, so nothing is linked against PyTorch.
typedef int32_t (*ParallelFor)(int64_t begin, int64_t end, int64_t grain,
                               void (*body)(int64_t, int64_t, void *), void *context);
typedef int32_t (*GetThreads)(uint32_t *count);

static ParallelFor parallel_for;
static GetThreads get_threads;

bool has_bf16_instructions;

EXPORT void set_up(ParallelFor run, GetThreads count, bool has_bf16) {
    parallel_for = run;
    get_threads = count;
    has_bf16_instructions = has_bf16;
}

int64_t thread_count(void) {
    uint32_t count = 1;
    get_threads(&count);
    return count;
}

typedef struct {
    Task task;
    const void *job;
    int64_t count;
    size_t scratch_bytes;
    atomic_int_fast64_t next;
} Queue;

// Utterances differ in length, so threads take tasks as they become free.
static void work(int64_t begin, int64_t end, void *context) {
    (void)begin, (void)end;
    Queue *queue = context;
    void *scratch = aligned_alloc(64, (queue->scratch_bytes / 64 + 1) * 64);
    if (!scratch) return;
    for (int64_t index; (index = atomic_fetch_add(&queue->next, 1)) < queue->count;)
        queue->task(queue->job, index, scratch);
    free(scratch);
}

int run_tasks(Task task, const void *job, int64_t count, size_t scratch_bytes) {
    Queue queue = {task, job, count, scratch_bytes, 0};
    int64_t threads = thread_count();
    int failed = parallel_for(0, count < threads ? count : threads, 1, work, &queue);
    return failed || queue.next < count;
}

void sum_parts(float *total, const float *parts, int64_t count, int64_t size) {
    FOR_VECTORS(at, lanes, 0, size,
        vec sum = splat(0);
        for (int64_t part = 0; part < count; part++) sum += load(parts, part * size + at, lanes, false);
        store(total, at, lanes, false, sum);
    );
}
