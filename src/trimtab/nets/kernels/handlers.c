// The three calls that XLA makes, and how their work is shared between its threads.
// A task writes only its own part of the results, so they do not depend on who runs it.

#include <stdatomic.h>
#include <stdlib.h>

#include "network.h"
#include "xla/ffi/api/c_api.h"

#if defined(__AVX512F__)
#include <cpuid.h>
#endif

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
__declspec(dllimport) int SwitchToThread(void);
#define sched_yield SwitchToThread
#else
#define EXPORTED
#include <sched.h>
#endif

enum { MOST_BLOCKS = 16, MOST_BUFFERS = 2 + 4 * MOST_BLOCKS };
enum { SHARED_WORK = 1000000 };  // Multiplications below which a second thread gains nothing.

// One network on one batch. A call under vmap has several, along the leading axes of all buffers.
typedef struct {
  const Block *blocks;
  Size depth, batch, strips, length;
  float *in[MOST_BUFFERS], *out[MOST_BUFFERS];
  int wants_input_gradient;
} Call;

typedef void Task(Call *call, Size index);

static Tapes tapes_in(Call *call, float *buffer) {
  return (Tapes){(Strip *)buffer, call->strips, call->length};
}

// x [B, I], parameters -> tapes, y [B, O]
static void forward(Call *call, Size strip) {
  Block first = call->blocks[0], last = call->blocks[call->depth - 1];
  Size row = strip * STRIP, rows = least(STRIP, call->batch - row);
  Strip *tape = on(tapes_in(call, call->out[0]), strip, 0);
  to_strips(tape + first.input, call->in[0] + row * first.inputs, rows, first.inputs);
  for (Size b = 0; b < call->depth; b++) block_forward(call->blocks[b], call->in + 1, tape);
  from_strips(call->out[1] + row * last.width, tape + last.output, rows, last.width);
}

// dy [B, O], tapes, parameters -> gradient tapes, and dx [B, I] if there is a buffer for it
static void backward(Call *call, Size strip) {
  Block first = call->blocks[0], last = call->blocks[call->depth - 1];
  Size row = strip * STRIP, rows = least(STRIP, call->batch - row);
  Strip *tape = on(tapes_in(call, call->in[1]), strip, 0);
  Strip *slopes = on(tapes_in(call, call->out[0]), strip, 0);
  to_strips(slopes + last.output, call->in[0] + row * last.width, rows, last.width);
  for (Size b = call->depth - 1; b >= 0; b--)
    block_backward(call->blocks[b], call->in + 2, tape, slopes, b || call->wants_input_gradient);
  if (call->wants_input_gradient)
    from_strips(call->out[1] + row * first.inputs, slopes + first.input, rows, first.inputs);
}

// tapes, gradient tapes -> the gradient of each parameter
static void gradients(Call *call, Size index) {
  const Block *block = call->blocks;
  for (; index >= strips_in(block->width); block++) index -= strips_in(block->width);
  Tapes tapes = tapes_in(call, call->in[0]), gradient_tapes = tapes_in(call, call->in[1]);
  parameter_gradients(*block, call->out, tapes, gradient_tapes, index * STRIP);
}

// On the heap, since a helper may start only after the caller has done all and returned.
typedef struct {
  Task *task;
  Call *call;
  Size count;
  _Atomic Size next, done, owners;
} Job;

static void work(Job *job) {
  for (Size index; (index = job->next++) < job->count; job->done++) job->task(job->call, index);
}

static void release(Job *job) {
  if (--job->owners == 0) free(job);
}

static void help(void *job) {
  work(job);
  release(job);
}

// Without a pool of threads the caller does all the work, so its errors are dropped.
static int failed(XLA_FFI_CallFrame *frame, XLA_FFI_Error *error) {
  XLA_FFI_Error_Destroy_Args args = {sizeof args, .error = error};
  if (error) frame->api->XLA_FFI_Error_Destroy(&args);
  return error != NULL;
}

static void run(XLA_FFI_CallFrame *frame, Task *task, Call *call, Size count) {
  Size multiplications = 0, threads = 1;
  for (Size b = 0; b < call->depth; b++)
    multiplications += call->strips * STRIP * call->blocks[b].inputs * call->blocks[b].width;
  XLA_FFI_ThreadPool_NumThreads_Args ask = {sizeof ask, .ctx = frame->ctx, .num_threads = &threads};
  if (multiplications >= SHARED_WORK)
    failed(frame, frame->api->XLA_FFI_ThreadPool_NumThreads(&ask));
  Job *job = threads > 1 ? malloc(sizeof *job) : NULL;
  if (!job) {
    for (Size index = 0; index < count; index++) task(call, index);
    return;
  }
  threads = least(threads, count);
  *job = (Job){task, call, count, .owners = threads};
  XLA_FFI_ThreadPool_Schedule_Args order = {sizeof order, NULL, frame->ctx, help, job};
  while (--threads)
    if (failed(frame, frame->api->XLA_FFI_ThreadPool_Schedule(&order))) release(job);
  work(job);
  while (job->done < count) sched_yield();
  release(job);
}

static Size elements(const XLA_FFI_Buffer *buffer, Size axes) {
  Size count = 1;
  for (Size axis = 0; axis < axes; axis++) count *= buffer->dims[axis];
  return count;
}

// Points at one lane's part of each buffer.
static void point(float **pointers, void **buffers, Size count, Size lane, Size lanes) {
  for (Size i = 0; i < count; i++) {
    XLA_FFI_Buffer *buffer = buffers[i];
    pointers[i] = (float *)buffer->data + elements(buffer, buffer->rank) / lanes * lane;
  }
}

static XLA_FFI_Error *handle(XLA_FFI_CallFrame *frame, Task *task) {
  // Every extension begins with `extension_base`, whose type JAX 0.10 and 0.12 name differently.
  XLA_FFI_Metadata_Extension *question = (void *)frame->extension_start;
  if (question && question->extension_base.type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata *answer = question->metadata;
    XLA_FFI_Api_Version version = {sizeof version, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    // An older XLA than the header's would refuse it, though nothing newer is used here.
    if (frame->api)
      version.minor_version = least(version.minor_version, frame->api->api_version.minor_version);
    answer->api_version = version;
    answer->traits = 0;
    return NULL;
  }
  const XLA_FFI_Array *table = frame->attrs.attrs[0];
  const XLA_FFI_Buffer *first = frame->args.args[0];
  const XLA_FFI_Buffer *tapes = task == gradients ? first : frame->rets.rets[0];
  Size axes = tapes->rank - 3, lanes = elements(tapes, axes), parts = 0;
  Call call = {
      .blocks = table->data,
      .depth = table->size * sizeof(int32_t) / sizeof(Block),
      .batch = first->dims[axes],
      .strips = tapes->dims[axes],
      .length = tapes->dims[axes + 1],
      .wants_input_gradient = task == backward && frame->rets.size == 2,
  };
  for (Size b = 0; b < call.depth; b++) parts += strips_in(call.blocks[b].width);
  for (Size lane = 0; lane < lanes; lane++) {
    point(call.in, frame->args.args, frame->args.size, lane, lanes);
    point(call.out, frame->rets.rets, frame->rets.size, lane, lanes);
    run(frame, task, &call, task == gradients ? parts : call.strips);
  }
  return NULL;
}

#define HANDLER(task) \
  EXPORTED XLA_FFI_Error *trimtab_##task(XLA_FFI_CallFrame *frame) { return handle(frame, task); }

HANDLER(forward)
HANDLER(backward)
HANDLER(gradients)

// Intel's processors have the instruction too, but are slower with it than in float32.
EXPORTED int trimtab_gains_from_bfloat16(void) {
#if defined(__AVX512F__)
  unsigned a, b, c, d;
  __cpuid(0, a, b, c, d);
  if (b != signature_AMD_ebx) return 0;
  __cpuid_count(7, 1, a, b, c, d);
  return (a & bit_AVX512BF16) != 0;
#else
  return 0;
#endif
}
