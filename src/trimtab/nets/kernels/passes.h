// The three calls for consecutive blocks: forward, backward, and the parameters' gradients.

#include "network.h"
#include "threads.h"

enum { MOST_BLOCKS = 16, MOST_BUFFERS = 2 + 4 * MOST_BLOCKS };

typedef struct {
  const Block *blocks;
  Size depth, batch, strips, length;
  float *in[MOST_BUFFERS], *out[MOST_BUFFERS];
  int wants_input_gradient;
} Pass;

static Tapes tapes_in(const Pass *pass, float *buffer) {
  return (Tapes){(Strip *)buffer, pass->strips, pass->length};
}

static void forward_strip(const void *subject, Size strip) {
  const Pass *pass = subject;
  Block first = pass->blocks[0], last = pass->blocks[pass->depth - 1];
  Size row = strip * STRIP, rows = least(STRIP, pass->batch - row);
  Strip *tape = on(tapes_in(pass, pass->out[0]), strip, 0);
  to_strips(tape + first.input, pass->in[0] + row * first.inputs, rows, first.inputs);
  for (Size b = 0; b < pass->depth; b++) block_forward(pass->blocks[b], pass->in + 1, tape);
  from_strips(pass->out[1] + row * last.width, tape + last.output, rows, last.width);
}

static void backward_strip(const void *subject, Size strip) {
  const Pass *pass = subject;
  Block first = pass->blocks[0], last = pass->blocks[pass->depth - 1];
  Size row = strip * STRIP, rows = least(STRIP, pass->batch - row);
  Strip *tape = on(tapes_in(pass, pass->in[1]), strip, 0);
  Strip *slopes = on(tapes_in(pass, pass->out[0]), strip, 0);
  to_strips(slopes + last.output, pass->in[0] + row * last.width, rows, last.width);
  for (Size b = pass->depth - 1; b >= 0; b--)
    block_backward(pass->blocks[b], pass->in + 2, tape, slopes, b || pass->wants_input_gradient);
  if (pass->wants_input_gradient)
    from_strips(pass->out[1] + row * first.inputs, slopes + first.input, rows, first.inputs);
}

static void gradients_part(const void *subject, Size index) {
  const Pass *pass = subject;
  const Block *block = pass->blocks;
  for (; index >= strips_in(block->width); block++) index -= strips_in(block->width);
  Tapes tapes = tapes_in(pass, pass->in[0]), gradient_tapes = tapes_in(pass, pass->in[1]);
  parameter_gradients(*block, pass->out, tapes, gradient_tapes, index * STRIP);
}

static void run_pass(const Call *call, Task *task, const XLA_FFI_Buffer *tapes) {
  Pass pass = {
      .blocks = call->table,
      .depth = call->table_bytes / sizeof(Block),
      .batch = side(call, operand(call, 0), 0),
      .strips = side(call, tapes, 0),
      .length = side(call, tapes, 1),
      .wants_input_gradient = task == backward_strip && call->results == 2,
  };
  for (Size i = 0; i < call->operands; i++) pass.in[i] = in(call, i);
  for (Size i = 0; i < call->results; i++) pass.out[i] = out(call, i);
  Size parts = 0, work = 0;
  for (const Block *block = pass.blocks; block < pass.blocks + pass.depth; block++) {
    parts += strips_in(block->width);
    work += pass.strips * STRIP * block->inputs * block->width;
  }
  share(call, task, &pass, task == gradients_part ? parts : pass.strips, work);
}

// x [B, I], parameters -> tapes, y [B, O]
static void forward(const Call *call) { run_pass(call, forward_strip, result(call, 0)); }

// dy [B, O], tapes, parameters -> gradient tapes, and dx [B, I] if there is a buffer for it
static void backward(const Call *call) { run_pass(call, backward_strip, result(call, 0)); }

// tapes, gradient tapes -> the gradient of each parameter
static void gradients(const Call *call) { run_pass(call, gradients_part, operand(call, 0)); }
