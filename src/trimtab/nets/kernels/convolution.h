// A 3×3 convolution with its bias and ReLU, and its gradients. Pictures are [H, W, C].
// The arithmetic runs along the outputs' channels, whose number is a multiple of CHANNELS.

#include "threads.h"

enum { CHANNELS = 16, TAPS = 3 };
enum { HEIGHT = LANES == 16 ? 8 : 6 };  // The most rows of a tile whose sums fit in registers.

typedef float Channels __attribute__((vector_size(4 * CHANNELS), aligned(4), may_alias));
typedef int32_t Signs __attribute__((vector_size(4 * CHANNELS)));

// out[r] += the sum over runs and terms of a[r, run, term] * b[run, term]. Steps count floats.
typedef struct {
  Size runs, terms, out_row, a_row, a_run, a_term, b_run, b_term;
} Sum;

INLINED void add_tile(float *to, const float *a, const float *b, Sum sum, int rows) {
  Channels sums[HEIGHT];
  UNROLLED for (int r = 0; r < rows; r++) sums[r] = *(Channels *)(to + r * sum.out_row);
  for (Size run = 0; run < sum.runs; run++) {
    const float *left = a + run * sum.a_run, *right = b + run * sum.b_run;
    for (Size term = 0; term < sum.terms; term++, left += sum.a_term, right += sum.b_term)
      UNROLLED for (int r = 0; r < rows; r++) sums[r] += left[r * sum.a_row] * *(Channels *)right;
  }
  UNROLLED for (int r = 0; r < rows; r++) *(Channels *)(to + r * sum.out_row) = sums[r];
}

INLINED void add_rows(float *to, const float *a, const float *b, Sum sum, Size count) {
  // Use tiles of nearly equal height, since a short tile stalls on the latency of its sums.
  for (Size tiles = (count + HEIGHT - 1) / HEIGHT; tiles; tiles--) {
    Size rows = (uint32_t)count / (uint32_t)tiles;
    UNROLLED for (int fixed = 1; fixed <= HEIGHT; fixed++)
      if (rows == fixed) add_tile(to, a, b, sum, fixed);
    to += rows * sum.out_row, a += rows * sum.a_row, count -= rows;
  }
}

// Each task takes one of the batch's G groups, and has one picture's scratch in buffers [G, ...].
typedef struct {
  const Call *call;
  Size batch, groups, stride, width, depth, size;  // The input x; `size` is per picture.
  Size rows, columns, channels, outputs;           // The output y; `outputs` is per picture.
} Convolution;

// Returns one picture as floats. Bytes are first mapped to [-0.5, 0.5] in the scratch `room`.
static const float *picture(const Convolution *c, Size index, float *room) {
  if (!holds_bytes(operand(c->call, 0))) return (float *)in(c->call, 0) + index * c->size;
  const uint8_t *bytes = (uint8_t *)in(c->call, 0) + index * c->size;
  Size size = c->size;
  _Pragma("omp simd") for (Size i = 0; i < size; i++) room[i] = bytes[i] * (1.f / 255) - 0.5f;
  return room;
}

static void convolve_group(const void *subject, Size group) {
  Convolution c = *(const Convolution *)subject;
  const float *weight = in(c.call, 1), *bias = in(c.call, 2);
  Size line = c.width * c.depth, span = TAPS * c.depth;
  Sum sum = {TAPS, span, c.channels, c.stride * c.depth, line, 1, span * c.channels, c.channels};
  for (Size n = c.batch * group / c.groups; n < c.batch * (group + 1) / c.groups; n++) {
    const float *x = picture(&c, n, (float *)out(c.call, 1) + group * c.size);
    float *y = (float *)out(c.call, 0) + n * c.outputs;
    for (Size row = 0; row < c.rows; row++, x += c.stride * line, y += c.columns * c.channels) {
      for (Size f = 0; f < c.channels; f += CHANNELS) {
        float *end = y + c.columns * c.channels;
        for (float *at = y + f; at < end; at += c.channels) *(Channels *)at = *(Channels *)(bias + f);
        add_rows(y + f, x, weight + f, sum, c.columns);
        for (float *at = y + f; at < end; at += c.channels)
          *(Channels *)at = (Channels)((Signs)(*(Channels *)at) & ~(*(Channels *)at < 0));
      }
    }
  }
}

static void add_input_gradient(Convolution c, float *dx, const float *dy, const float *turned) {
  Size line = c.width * c.depth, span = TAPS * c.depth;
  Sum sum = {1, c.channels, c.stride * c.depth, c.channels, 0, 1, 0, span};
  memset(dx, 0, c.size * sizeof *dx);
  for (Size row = 0; row < c.rows; row++, dx += c.stride * line, dy += c.columns * c.channels)
    for (Size tap = 0; tap < TAPS; tap++)
      for (Size f = 0; f < span; f += CHANNELS)
        add_rows(dx + tap * line + f, dy, turned + tap * c.channels * span + f, sum, c.columns);
}

static void convolve_group_back(const void *subject, Size group) {
  Convolution c = *(const Convolution *)subject;
  Size line = c.width * c.depth, span = TAPS * c.depth, weights = TAPS * span * c.channels;
  float *of_weight = memset((float *)out(c.call, 0) + group * weights, 0, 4 * weights);
  float *of_bias = memset((float *)out(c.call, 1) + group * c.channels, 0, 4 * c.channels);
  float *slope = (float *)out(c.call, 3) + group * c.outputs;
  Sum sum = {c.rows,          c.columns,          c.channels,             1,
             c.stride * line, c.stride * c.depth, c.columns * c.channels, c.channels};
  for (Size n = c.batch * group / c.groups; n < c.batch * (group + 1) / c.groups; n++) {
    const float *x = picture(&c, n, (float *)out(c.call, 2) + group * c.size);
    const float *y = (float *)in(c.call, 1) + n * c.outputs;
    const float *dy = (float *)in(c.call, 2) + n * c.outputs;
    for (Size f = 0; f < c.channels; f += CHANNELS) {
      Channels sums = *(Channels *)(of_bias + f);
      for (Size at = f; at < c.outputs; at += c.channels)
        sums += *(Channels *)(slope + at) =
            (Channels)((Signs)(*(Channels *)(dy + at)) & (*(Channels *)(y + at) > 0));
      *(Channels *)(of_bias + f) = sums;
    }
    for (Size f = 0; f < c.channels; f += CHANNELS)
      for (Size tap = 0; tap < TAPS; tap++)
        add_rows(of_weight + tap * span * c.channels + f, x + tap * line, slope + f, sum, span);
    if (c.call->results > 4)
      add_input_gradient(c, (float *)out(c.call, 4) + n * c.size, slope, in(c.call, 3));
  }
}

static void run_convolution(const Call *call, Task *task, const XLA_FFI_Buffer *y) {
  const XLA_FFI_Buffer *x = operand(call, 0);
  Convolution c = {call, side(call, x, 0), side(call, result(call, 1), 0), *(int32_t *)call->table};
  c.width = side(call, x, 2), c.depth = side(call, x, 3);
  c.rows = side(call, y, 1), c.columns = side(call, y, 2), c.channels = side(call, y, 3);
  c.size = side(call, x, 1) * c.width * c.depth, c.outputs = c.rows * c.columns * c.channels;
  share(call, task, &c, c.groups, c.batch * c.outputs * TAPS * TAPS * c.depth);
}

// x [B, H, W, C], weight [3, 3, C, C′], bias [C′] -> y [B, H′, W′, C′], scratch [G, H, W, C]
static void convolve(const Call *call) { run_convolution(call, convolve_group, result(call, 0)); }

// x, y, dy, the weight as [3, C′, 3, C] -> gradients of the weight [G, 3, 3, C, C′] and the bias
// [G, C′], scratch for x and dy, and dx if it has a buffer. For dx, CHANNELS must divide C.
static void convolve_back(const Call *call) {
  run_convolution(call, convolve_group_back, operand(call, 1));
}
