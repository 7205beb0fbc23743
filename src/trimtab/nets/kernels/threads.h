// Shares a kernel's tasks between the caller and XLA's other threads.
// A task writes only its own part of the results, so they do not depend on who runs it.

#pragma once

#include <fenv.h>
#include <stdatomic.h>

#include "call.h"

#ifdef _WIN32
__declspec(dllimport) int SwitchToThread(void);
#define sched_yield SwitchToThread
#else
#include <sched.h>
#endif

enum { SHARED_WORK = 1000000 };  // With fewer multiplications, a second thread gains nothing.
// Waking a thread takes longer than many kernels do, so a helper polls this often for a new job.
enum { PATIENCE = 1000 };

typedef void Task(const void *subject, Size index);

typedef struct {
  Task *task;
  const void *subject;
  Size count;
  _Atomic Size claimed, left;  // `left` falls as helpers take tasks from the end.
  fenv_t rules;                // XLA's threads flush subnormal numbers to 0, and Python's does not.
} Job;

static struct {
  _Atomic(Job *) job;
  _Atomic Size is_taken, helpers, threads, at_work;
} board;

// Works on the job that is on the board, if any. Returns whether it had a task left.
static int take_tasks(void) {
  if (!board.job) return 0;
  board.at_work++;  // The job is on the caller's stack, so the caller waits until this is 0.
  Job *job = board.job;
  int found = job && job->claimed++ < job->count;
  fenv_t own;
  if (found) {
    fegetenv(&own), fesetenv(&job->rules);
    do job->task(job->subject, --job->left);
    while (job->claimed++ < job->count);
  }
  board.at_work--;
  if (found) fesetenv(&own);
  return found;
}

static void help(void *nothing) {
  for (int idle = 0; idle < PATIENCE && board.helpers < board.threads; sched_yield())
    idle = take_tasks() ? 0 : idle + 1;
  board.helpers--;
}

// Frees an error and returns whether there was one. The caller can do all the work without a pool.
static int failed(XLA_FFI_CallFrame *frame, XLA_FFI_Error *error) {
  XLA_FFI_Error_Destroy_Args args = {sizeof args, .error = error};
  if (error) frame->api->XLA_FFI_Error_Destroy(&args);
  return error != NULL;
}

static void share(const Call *call, Task *task, const void *subject, Size count, Size work) {
  XLA_FFI_CallFrame *frame = call->frame;
  Size threads = 1;
  XLA_FFI_ThreadPool_NumThreads_Args ask = {sizeof ask, .ctx = frame->ctx, .num_threads = &threads};
  if (work >= SHARED_WORK && count > 1 && frame->api)
    failed(frame, frame->api->XLA_FFI_ThreadPool_NumThreads(&ask));
  if (threads < 2 || atomic_exchange(&board.is_taken, 1)) {
    for (Size index = 0; index < count; index++) task(subject, index);
    return;
  }
  Job job = {task, subject, count, 0, count};
  fegetenv(&job.rules);
  if (board.threads != threads) board.threads = threads;
  board.job = &job;
  XLA_FFI_ThreadPool_Schedule_Args order = {sizeof order, NULL, frame->ctx, help, NULL};
  for (Size missing = least(threads, count) - 1 - board.helpers; missing > 0; missing--) {
    board.helpers++;
    if (failed(frame, frame->api->XLA_FFI_ThreadPool_Schedule(&order))) board.helpers--;
  }
  // The caller and helpers start at opposite ends, so each tends to get rows still in its cache.
  for (Size index = 0; job.claimed++ < count; index++) task(subject, index);
  board.job = NULL;
  while (board.at_work) sched_yield();
  board.is_taken = 0;
}
