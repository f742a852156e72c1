// Distributes tasks over PyTorch's threads. The kernels start none of their own.
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#define EXPORT __attribute__((visibility("default")))

// Each task writes only its own part of the output, so results do not depend on the threads.
typedef void (*Task)(const void *job, int64_t index, void *scratch);

// Runs tasks 0 to count - 1, each with `scratch_bytes` of its thread's own. Returns 0 on success.
int run_tasks(Task task, const void *job, int64_t count, size_t scratch_bytes);

int64_t thread_count(void);

static inline float *allocate_floats(int64_t count) { return aligned_alloc(64, (count / 16 + 1) * 64); }

// Sets `total` to the sum of `count` consecutive arrays of `size` floats, in their order.
void sum_parts(float *total, const float *parts, int64_t count, int64_t size);
