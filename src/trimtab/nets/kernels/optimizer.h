// Adam's step and the soft update of targets, each for all arrays of a network in one call.

#include <math.h>

#include "threads.h"

enum { SLICES = 4 };  // Each task handles one slice of all the arrays, laid end to end.
enum { STEP_WORK = 80, MOVE_WORK = 30 };  // The cost of one element, in multiplications.

// Returns where a slice begins within an array of `count`, which follows `before` of `all` numbers.
static Size slice_start(Size slice, Size all, Size before, Size count) {
  Size start = all * slice / SLICES - before;
  return start < 0 ? 0 : least(count, strips_in(start) * STRIP);
}

static Size all_elements(const Call *call, Size first, Size arrays) {
  Size count = 0;
  for (Size i = first; i < first + arrays; i++) count += elements(call, operand(call, i));
  return count;
}

// The layout must match the table in `shortcuts.adam`.
typedef struct {
  float epsilon, most_norm, coupled_decay, decoupled_decay;
} Adam;

typedef struct {
  const Call *call;
  Size arrays, all;
  float rate, shrink, mean_gain, square_gain;
} Descent;

static void descend_slice(const void *subject, Size slice) {
  Descent step = *(const Descent *)subject;
  const Call *call = step.call;
  Adam adam = *(const Adam *)call->table;
  for (Size a = 0, before = 0, count; a < step.arrays; a++, before += count) {
    const float *gradient = in(call, 2 + 3 * step.arrays + a);
    float *weight = out(call, 1 + a), *mean = out(call, 1 + step.arrays + a);
    float *square = out(call, 1 + 2 * step.arrays + a);
    count = elements(call, result(call, 1 + a));
    Size stop = slice_start(slice + 1, step.all, before, count);
    float decays = rank(call, result(call, 1 + a)) > 1;
    float coupled = decays * adam.coupled_decay, decoupled = decays * adam.decoupled_decay;
    ALONG(i, slice_start(slice, step.all, before, count), stop) {
      float g = step.shrink * gradient[i] + coupled * weight[i];
      mean[i] = 0.1f * g + 0.9f * mean[i];
      square[i] = 0.001f * (g * g) + 0.999f * square[i];
      float up = step.mean_gain * mean[i] / (sqrtf(step.square_gain * square[i]) + adam.epsilon);
      weight[i] -= step.rate * (up + decoupled * weight[i]);
    }
  }
}

static float norm(const Call *call, Size first, Size arrays) {
  Strip sum = {0};
  for (Size a = first; a < first + arrays; a++) {
    const float *x = in(call, a), *end = x + elements(call, operand(call, a));
    for (; end - x >= STRIP; x += STRIP) EACH(i) sum.at[i] += x[i] * x[i];
    for (int i = 0; i < end - x; i++) sum.at[i] += x[i] * x[i];
  }
  return sqrtf(total(sum));
}

// count, rate, weights, means, squares, gradients -> count, and in place weights, means, squares
static void adam(const Call *call) {
  int32_t count = *(int32_t *)in(call, 0);
  *(int32_t *)out(call, 0) = count += count < INT32_MAX;
  Size arrays = call->results / 3;
  Descent step = {call, arrays, all_elements(call, 2, arrays), *(float *)in(call, 1), 1};
  step.mean_gain = 1 / (1 - powf(0.9f, count)), step.square_gain = 1 / (1 - powf(0.999f, count));
  float most = ((const Adam *)call->table)->most_norm;
  if (most < INFINITY) step.shrink = most / norm(call, 2 + 3 * step.arrays, step.arrays);
  if (step.shrink > 1) step.shrink = 1;
  share(call, descend_slice, &step, SLICES, STEP_WORK * step.all);
}

static void move_slice(const void *subject, Size slice) {
  const Call *call = subject;
  float tau = *(float *)in(call, 0);
  Size all = all_elements(call, 1, call->results);
  for (Size a = 0, before = 0, count; a < call->results; a++, before += count) {
    const float *online = in(call, 1 + call->results + a);
    float *target = out(call, a);
    count = elements(call, result(call, a));
    Size stop = slice_start(slice + 1, all, before, count);
    ALONG(i, slice_start(slice, all, before, count), stop)
      target[i] = tau * online[i] + (1 - tau) * target[i];
  }
}

// tau, targets, their networks -> the targets, in place
static void soft_update(const Call *call) {
  share(call, move_slice, call, SLICES, MOVE_WORK * all_elements(call, 1, call->results));
}
