// The three calls for consecutive blocks: forward, backward, and the parameters' gradients.
// A call serves M networks of one shape. Two threads then tend to keep to one network each, and so
// to the weights and tapes in their own caches.

#include "network.h"
#include "threads.h"

enum { MOST_BLOCKS = 16 };

typedef struct {
  const Call *call;
  const Block *blocks, *last;
  Size batch, strips, length, arrays, tasks;  // The last four are for each network.
} Pass;

static Tapes tapes_in(const Pass *pass, Strip *buffer, Size task) {
  Size network = task / pass->tasks;
  return (Tapes){buffer + network * pass->strips * pass->length, pass->strips, pass->length};
}

// Lists the parameters of a task's network, or their gradients, from the call's buffer `first` on.
static void list(float **arrays, const Pass *pass, void *(*buffer)(const Call *, Size), Size first,
                 Size task) {
  first += task / pass->tasks * pass->arrays;
  for (Size i = 0; i < pass->arrays; i++) arrays[i] = buffer(pass->call, first + i);
}

// Returns a row of a task's network, in a buffer [M, B, width].
static float *row_in(const Pass *pass, float *buffer, Size task, Size row, Size width) {
  return buffer + (task / pass->tasks * pass->batch + row) * width;
}

// Where no gradient follows there are fewer tapes than strips, and each stays in the cache.
static void forward_tape(const void *subject, Size task) {
  const Pass *pass = subject;
  const Block *first = pass->blocks, *last = pass->last;
  float *parameters[4 * MOST_BLOCKS], *x = in(pass->call, 0), *y = out(pass->call, 1);
  list(parameters, pass, in, 1, task);
  Size own = task % pass->tasks, all = strips_in(pass->batch);
  Strip *tape = on(tapes_in(pass, out(pass->call, 0), task), own, 0);
  for (Size strip = own * all / pass->tasks; strip < (own + 1) * all / pass->tasks; strip++) {
    Size row = strip * STRIP, rows = least(STRIP, pass->batch - row);
    to_strips(tape + first->input, x + row * first->inputs, rows, first->inputs);
    for (Size b = 0; b <= last - first; b++) block_forward(first[b], parameters, tape);
    from_strips(row_in(pass, y, task, row, last->width), tape + last->output, rows, last->width);
  }
}

static void backward_strip(const void *subject, Size task) {
  const Pass *pass = subject;
  const Block *first = pass->blocks, *last = pass->last;
  float *parameters[4 * MOST_BLOCKS], *dy = in(pass->call, 0);
  list(parameters, pass, in, 2, task);
  Size own = task % pass->tasks, row = own * STRIP, rows = least(STRIP, pass->batch - row);
  Strip *tape = on(tapes_in(pass, in(pass->call, 1), task), own, 0);
  Strip *slopes = on(tapes_in(pass, out(pass->call, 0), task), own, 0);
  int to_input = pass->call->results == 2;
  to_strips(slopes + last->output, row_in(pass, dy, task, row, last->width), rows, last->width);
  for (Size b = last - first; b >= 0; b--)
    block_backward(first[b], parameters, tape, slopes, b || to_input);
  if (!to_input) return;
  float *dx = row_in(pass, out(pass->call, 1), task, row, first->inputs);
  from_strips(dx, slopes + first->input, rows, first->inputs);
}

static void gradients_part(const void *subject, Size task) {
  const Pass *pass = subject;
  const Block *block = pass->blocks;
  float *results[4 * MOST_BLOCKS];
  list(results, pass, out, 0, task);
  Size part = task % pass->tasks;
  for (; part >= strips_in(block->width); block++) part -= strips_in(block->width);
  Tapes tapes = tapes_in(pass, in(pass->call, 0), task);
  Tapes slopes = tapes_in(pass, in(pass->call, 1), task);
  parameter_gradients(*block, results, tapes, slopes, part * STRIP);
}

static void run_pass(const Call *call, Task *task, const XLA_FFI_Buffer *tapes, Size batch) {
  const Block *first = call->table, *last = first + call->table_bytes / sizeof(Block) - 1;
  Pass pass = {call, first, last, batch, side(call, tapes, 1), side(call, tapes, 2)};
  Size networks = side(call, tapes, 0), parts = 0, work = 0;
  for (const Block *block = first; block <= last; block++) {
    pass.arrays += has_norm(*block) ? 4 : 2;
    parts += strips_in(block->width);
    work += networks * batch * block->inputs * block->width;
  }
  pass.tasks = task == gradients_part ? parts : pass.strips;
  share(call, task, &pass, networks * pass.tasks, work);
}

// x [B, I], each network's parameters -> tapes [M, ...], y [M, B, O]
static void forward(const Call *call) {
  run_pass(call, forward_tape, result(call, 0), side(call, operand(call, 0), 0));
}

// dy [M, B, O], tapes, parameters -> gradient tapes, and dx [M, B, I] if there is a buffer for it
static void backward(const Call *call) {
  run_pass(call, backward_strip, result(call, 0), side(call, operand(call, 0), 1));
}

// tapes, gradient tapes -> the gradient of each parameter
static void gradients(const Call *call) {
  run_pass(call, gradients_part, operand(call, 0), STRIP * side(call, operand(call, 0), 1));
}
