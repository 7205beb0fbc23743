// A row of blocks, each a Dense layer with an optional LayerNorm and activation, and its gradients.
// The forward pass leaves its results on a tape. The backward pass fills a second tape of the same
// layout with their gradients, and the gradients of the parameters are read from the two.

#pragma once

#include <math.h>

#include "bfloat16.h"

enum { NONE, RELU, TANH, SOFTMAX, LOG_SOFTMAX };

// Must match BLOCK in passes.py. `input`, `linear` and `output` are positions on the tape.
typedef struct {
  int32_t inputs, width, activation;
  int32_t parameter;  // The index of its weight, which the bias, gain and shift follow.
  int32_t input;
  int32_t linear;  // With LayerNorm, the normalized values and then 1 / deviation. Else `output`.
  int32_t output;
  int32_t rounds;  // Whether its products are in bfloat16.
  float epsilon;
} Block;

static int has_norm(Block block) { return block.linear != block.output; }

// Lambert's continued fraction at x / 4, doubled twice. The error is below 1e-6.
INLINED float fast_tanh(float x) {
  x = (x > 9 ? 9 : x < -9 ? -9 : x) / 4;
  float square = x * x;
  float p = x * (135135 + square * (17325 + square * (378 + square)));
  float q = 135135 + square * (62370 + square * (3150 + square * 28));
  float twice_p = 2 * p * q, twice_q = p * p + q * q;
  return 2 * twice_p * twice_q / (twice_p * twice_p + twice_q * twice_q);
}

// For x <= 0: a power of two, times Taylor's series for the rest. The error is below 3e-7.
INLINED float fast_exp(float x) {
  x = x < -80 ? -80 : x;
  union {
    float number;
    uint32_t bits;
  } power = {x * 1.44269504f + (0x1.8p23f + 127)};  // The sum rounds x / ln 2 into the low bits.
  float twos = power.number - (0x1.8p23f + 127);
  float r = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // log 2, in two parts.
  power.bits <<= 23;
  float tail = 1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720)));
  return power.number * (1 + r * (1 + r * (0.5f + r * tail)));
}

static void softmax(Strip *y, Size width, int as_log) {
  Strip top = y[0], sum = {0};
  for (Size f = 1; f < width; f++) EACH(i) top.at[i] = fmaxf(top.at[i], y[f].at[i]);
  if (as_log) {
    for (Size f = 0; f < width; f++) EACH(i) sum.at[i] += fast_exp(y[f].at[i] -= top.at[i]);
    for (int i = 0; i < STRIP; i++) sum.at[i] = logf(sum.at[i]);
    for (Size f = 0; f < width; f++) EACH(i) y[f].at[i] -= sum.at[i];
  } else {
    for (Size f = 0; f < width; f++)
      EACH(i) sum.at[i] += y[f].at[i] = fast_exp(y[f].at[i] - top.at[i]);
    EACH(i) sum.at[i] = 1 / sum.at[i];
    for (Size f = 0; f < width; f++) EACH(i) y[f].at[i] *= sum.at[i];
  }
}

static void softmax_backward(const Strip *y, Strip *dy, Size width, int as_log) {
  Strip sum = {0};
  if (as_log) {
    for (Size f = 0; f < width; f++) EACH(i) sum.at[i] += dy[f].at[i];
    for (Size f = 0; f < width; f++) EACH(i) dy[f].at[i] -= fast_exp(y[f].at[i]) * sum.at[i];
  } else {
    for (Size f = 0; f < width; f++) EACH(i) sum.at[i] += y[f].at[i] * dy[f].at[i];
    for (Size f = 0; f < width; f++) EACH(i) dy[f].at[i] = y[f].at[i] * (dy[f].at[i] - sum.at[i]);
  }
}

static void normalize(Block block, Strip *tape, const float *gain, const float *shift) {
  Strip *x = tape + block.linear, *y = tape + block.output, mean = {0}, squares = {0}, scale;
  Size width = block.width;
  for (Size f = 0; f < width; f++) EACH(i) mean.at[i] += x[f].at[i];
  EACH(i) mean.at[i] /= width;
  for (Size f = 0; f < width; f++)
    EACH(i) squares.at[i] += (x[f].at[i] - mean.at[i]) * (x[f].at[i] - mean.at[i]);
  EACH(i) scale.at[i] = 1 / sqrtf(squares.at[i] / width + block.epsilon);
  x[width] = scale;
  float floor = block.activation == RELU ? 0 : -INFINITY;
  for (Size f = 0; f < width; f++) {
    float own_gain = gain[f], own_shift = shift[f];
    EACH(i) {
      x[f].at[i] = (x[f].at[i] - mean.at[i]) * scale.at[i];
      float value = x[f].at[i] * own_gain + own_shift;
      y[f].at[i] = value < floor ? floor : value;
    }
  }
}

static void normalize_backward(Block block, const Strip *tape, Strip *gradients,
                               const float *gain) {
  const Strip *x = tape + block.linear, *dy = gradients + block.output;
  Strip *dx = gradients + block.linear, mean = {0}, along = {0};
  Size width = block.width;
  for (Size f = 0; f < width; f++) {
    float share = gain[f] / width;
    EACH(i) {
      mean.at[i] += share * dy[f].at[i];
      along.at[i] += share * dy[f].at[i] * x[f].at[i];
    }
  }
  Strip scale = x[width];
  for (Size f = 0; f < width; f++) {
    float own = gain[f];
    EACH(i) dx[f].at[i] = scale.at[i] * (own * dy[f].at[i] - mean.at[i] - x[f].at[i] * along.at[i]);
  }
}

static void block_forward(Block block, float *const *parameters, Strip *tape) {
  float *const *own = parameters + block.parameter;
  Strip *x = tape + block.linear, *y = tape + block.output;
  Matrix weight = {own[0], block.width, block.inputs, 1, block.width};
  // ReLU is fused into the pass before it. Every activation passes NaNs on, so they are noticed.
  int rectifies = block.activation == RELU && !has_norm(block);
  Ends ends = {.bias = own[1], .rectifies = rectifies};
  if (block.rounds) rounded_product(x, weight, tape + block.input, ends);
  else product(x, weight, tape + block.input, ends);
  if (has_norm(block)) normalize(block, tape, own[2], own[3]);
  if (block.activation == TANH)
    for (Size f = 0; f < block.width; f++) EACH(i) y[f].at[i] = fast_tanh(y[f].at[i]);
  if (block.activation >= SOFTMAX) softmax(y, block.width, block.activation == LOG_SOFTMAX);
}

// Backpropagates through a block, as far as its input if `to_input` is set.
static void block_backward(Block block, float *const *parameters, const Strip *tape, Strip *gradients,
                           int to_input) {
  float *const *own = parameters + block.parameter;
  const Strip *y = tape + block.output;
  Strip *dy = gradients + block.output, *dx = gradients + block.input;
  for (Size f = 0; f < block.width; f++) {
    if (block.activation == RELU) EACH(i) dy[f].at[i] = y[f].at[i] > 0 ? dy[f].at[i] : 0;
    if (block.activation == TANH) EACH(i) dy[f].at[i] *= 1 - y[f].at[i] * y[f].at[i];
  }
  if (block.activation >= SOFTMAX)
    softmax_backward(y, dy, block.width, block.activation == LOG_SOFTMAX);
  if (has_norm(block)) normalize_backward(block, tape, gradients, own[2]);
  if (!to_input) return;
  Matrix weight = {own[0], block.inputs, block.width, block.width, 1};
  if (block.rounds) rounded_product(dx, weight, gradients + block.linear, (Ends){0});
  else product(dx, weight, gradients + block.linear, (Ends){0});
}

// One tape for each STRIP rows of a batch.
typedef struct {
  Strip *data;
  Size count, length;
} Tapes;

static Strip *on(Tapes tapes, Size index, Size position) {
  return tapes.data + index * tapes.length + position;
}

// Packs `count` strips of one tape in bfloat16 pairs with those of the next tape, or with 0.
static Strip *paired(Strip *out, Tapes tapes, Size index, Size position, Size count) {
  const Strip *low = on(tapes, index, position), *high = low + tapes.length;
  for (Size f = 0; f < count; f++)
    pair(out + f, low[f].at, high[f].at, STRIP, index + 1 < tapes.count ? STRIP : 0);
  return out;
}

// Computes the tile of the weight's gradient, at most STRIP x STRIP, that begins at [row, column].
static void weight_gradient(Block block, float *weight, Tapes tapes, Tapes gradients, Size row,
                            Size column) {
  Size rows = least(STRIP, block.inputs - row), columns = least(STRIP, block.width - column);
  int upright = columns >= rows;  // The longer side goes along the strips.
  Size along = upright ? columns : rows, across = upright ? rows : columns;
  Tapes longer = upright ? gradients : tapes, shorter = upright ? tapes : gradients;
  Size x = block.input + row, dy = block.linear + column;
  Size on_longer = upright ? dy : x, on_shorter = upright ? x : dy;
  _Alignas(64) Strip sums[STRIP], turned[STRIP], pairs[STRIP];
  if (along < STRIP) memset(turned, 0, sizeof turned);
  for (Size index = 0; index < tapes.count; index += block.rounds ? 2 : 1) {
    if (block.rounds) {
      Strip *side = paired(pairs, longer, index, on_longer, along);
      transpose(turned->at, STRIP, side->at, STRIP, along, STRIP);
      Matrix other = {paired(pairs, shorter, index, on_shorter, across)->at, across, STRIP, STRIP, 1};
      product(sums, other, turned, (Ends){.adds = index > 0, .paired = 1});
    } else {
      transpose(turned->at, STRIP, on(longer, index, on_longer)->at, STRIP, along, STRIP);
      Matrix other = {on(shorter, index, on_shorter)->at, across, STRIP, STRIP, 1};
      product(sums, other, turned, (Ends){.adds = index > 0});
    }
  }
  float *corner = weight + row * block.width + column;
  if (upright) {
    for (Size r = 0; r < rows; r++)
      memcpy(corner + r * block.width, sums + r, columns * sizeof(float));
  } else {
    transpose(corner, block.width, sums->at, STRIP, columns, rows);
  }
}

// Sums a gradient over the batch. If `factor` >= 0, multiplies it by the tape's values there.
static float batch_sum(Tapes gradients, Size position, Tapes tapes, Size factor) {
  Strip sum = {0};
  for (Size index = 0; index < tapes.count; index++) {
    const float *gradient = on(gradients, index, position)->at;
    if (factor < 0) EACH(i) sum.at[i] += gradient[i];
    else EACH(i) sum.at[i] += gradient[i] * on(tapes, index, factor)->at[i];
  }
  return total(sum);
}

// Computes the parameters' gradients for up to STRIP of the block's outputs, from `first` on.
static void parameter_gradients(Block block, float *const *results, Tapes tapes, Tapes gradients,
                                Size first) {
  float *const *own = results + block.parameter;
  for (Size row = 0; row < block.inputs; row += STRIP)
    weight_gradient(block, own[0], tapes, gradients, row, first);
  for (Size f = first; f < least(first + STRIP, block.width); f++) {
    own[1][f] = batch_sum(gradients, block.linear + f, tapes, -1);
    if (!has_norm(block)) continue;
    own[2][f] = batch_sum(gradients, block.output + f, tapes, block.linear + f);
    own[3][f] = batch_sum(gradients, block.output + f, tapes, -1);
  }
}
