// Runs a few observations through a policy's layers, row by row. Python calls this without XLA.

#include "network.h"

enum { ACT_DENSE, ACT_STANDARDIZE, ACT_NORM, ACT_RELU, ACT_TANH };

// One layer. The layout must match STAGE in acting.py.
typedef struct {
  Size kind, rows, inputs, width;
  const float *x, *first, *second;  // [rows, inputs], and the layer's two arrays.
  float *y;                         // [rows, width], or NULL after the last stage.
  double number;                    // Standardize's limit, or LayerNorm's epsilon.
} Stage;

static void dense_row(float *y, const float *x, const Stage *stage) {
  Size width = stage->width, f = 0;
  for (; f + STRIP <= width; f += STRIP) {
    Vector sums[STRIP / LANES];
    memcpy(sums, stage->second + f, sizeof sums);
    for (Size k = 0; k < stage->inputs; k++) {
      const Vector *weights = (const Vector *)(stage->first + k * width + f);
      UNROLLED for (int v = 0; v < STRIP / LANES; v++) sums[v] += x[k] * weights[v];
    }
    memcpy(y + f, sums, sizeof sums);
  }
  for (; f + 4 <= width; f += 4) {
    Quad sums = *(const Quad *)(stage->second + f);
    for (Size k = 0; k < stage->inputs; k++) sums += x[k] * *(Quad *)(stage->first + k * width + f);
    *(Quad *)(y + f) = sums;
  }
  for (; f < width; f++) {
    float sum = stage->second[f];
    for (Size k = 0; k < stage->inputs; k++) sum += x[k] * stage->first[k * width + f];
    y[f] = sum;
  }
}

#define ALONG(f) _Pragma("omp simd") for (Size f = 0; f < width; f++)

static void act_row(float *y, const float *x, const Stage *stage) {
  const float *first = stage->first, *second = stage->second;
  Size width = stage->width;
  float number = stage->number, mean = 0, squares = 0;
  switch (stage->kind) {
    case ACT_DENSE:
      dense_row(y, x, stage);
      break;
    case ACT_STANDARDIZE:
      ALONG(f) {
        float value = (x[f] - first[f]) * second[f];
        y[f] = value < -number ? -number : value > number ? number : value;
      }
      break;
    case ACT_NORM:
      for (Size f = 0; f < width; f++) mean += x[f];
      mean /= width;
      for (Size f = 0; f < width; f++) squares += (x[f] - mean) * (x[f] - mean);
      float scale = 1 / sqrtf(squares / width + number);
      ALONG(f) y[f] = (x[f] - mean) * scale * first[f] + second[f];
      break;
    case ACT_RELU:
      ALONG(f) y[f] = x[f] < 0 ? 0 : x[f];
      break;
    case ACT_TANH:
      ALONG(f) y[f] = fast_tanh(x[f]);
  }
}

static void act(const Stage *stage) {
  for (; stage->y; stage++)
    for (Size row = 0; row < stage->rows; row++)
      act_row(stage->y + row * stage->width, stage->x + row * stage->inputs, stage);
}
