// Runs the operations that tracer.py has recorded. Python calls this without XLA.
// Numbers are doubles in between, and rounding each result gives the bits of float32 arithmetic.

#include "network.h"

// The layout must match OPERATION in tracer.py.
typedef struct {
  Size kind, count, length, rounds;
  double *y;
  const void *operands[3];
} Operation;

// Each has NumPy's name, and all pass NaNs on as NumPy does.
#define ELEMENTWISE(WITH)                                                                         \
  WITH(add, a + b) WITH(subtract, a - b) WITH(multiply, a * b) WITH(divide, a / b)                \
  WITH(negative, -a) WITH(positive, a) WITH(absolute, fabs(a)) WITH(sqrt, sqrt(a))                \
  WITH(maximum, a > b || a != a ? a : b) WITH(minimum, a < b || a != a ? a : b)                   \
  WITH(tanh, fast_tanh(a)) WITH(exp, exp(a)) WITH(expm1, expm1(a)) WITH(rint, rint(a))            \
  WITH(ceil, ceil(a)) WITH(remainder, a - floor(a / b) * b)                                       \
  WITH(trunc, trunc(a)) WITH(isnan, a != a) WITH(equal, a == b) WITH(not_equal, a != b)           \
  WITH(less, a < b) WITH(less_equal, a <= b) WITH(greater, a > b) WITH(greater_equal, a >= b)     \
  WITH(invert, !a) WITH(bitwise_and, a * b) WITH(bitwise_or, a + b > 0) WITH(where, a ? b : c)
// How the result `y` for a row takes in its number `x`, at index `k`. argmax passes over a NaN.
#define REDUCTIONS(WITH)                                                   \
  WITH(sum, y + x) WITH(max, x > y || x != x ? x : y) WITH(min, x < y || x != x ? x : y) \
  WITH(argmax, x > row[(Size)y] ? k : y)
#define TYPES(WITH)                                                                       \
  WITH(float32, float) WITH(float64, double) WITH(int32, int32_t) WITH(int64, int64_t)    \
  WITH(bool, _Bool) WITH(int8, int8_t)

#define OPERATIONS(ONE, BOTH) ONE(matmul, ) ONE(take, ) ONE(argsort, ) ELEMENTWISE(ONE) REDUCTIONS(ONE) TYPES(BOTH)
#define KIND(name, _) DO_##name,
#define KINDS(name, _) DO_load_##name, DO_store_##name,
#define NAME(name, _) #name " "
#define NAMES(name, _) "load_" #name " store_" #name " "
enum { OPERATIONS(KIND, KINDS) };

// Computes the sums of n outputs at a time, for as long as that many are left.
#define COLUMNS(n)                                                                  \
  for (; f + n <= width; f += n) {                                                  \
    typedef float Part __attribute__((vector_size(4 * n), aligned(4), may_alias));  \
    Part sums = {0};                                                                \
    for (Size k = 0; k < inputs; k++) sums += (float)x[k] * *(Part *)(weight + k * width + f); \
    for (int i = 0; i < n; i++) y[f + i] = sums[i];                                 \
  }

// y [width] = x [inputs] @ weight, in float32.
static void row_product(double *y, const double *x, const float *weight, Size inputs, Size width) {
  Size f = 0;
  COLUMNS(64) COLUMNS(16) COLUMNS(4) COLUMNS(2) COLUMNS(1)
}

// A stable sort by insertion, which gives indices.
static void sort_row(double *order, const double *x, Size count) {
  for (Size next = 0, at; next < count; order[at] = next++)
    for (at = next; at && x[next] < x[(Size)order[at - 1]]; at--) order[at] = order[at - 1];
}

static void operate(Operation op, Size step) {
  const double *first = op.operands[0], *second = op.operands[1], *third = op.operands[2];
  char *const *places = op.operands[1];  // For a load or a store, which moves by `length` a step.
  switch (op.kind) {
#define APPLY(name, formula)                            \
  case DO_##name:                                       \
    for (Size i = 0; i < op.count; i++) {               \
      double a = first[i], b = second[i], c = third[i]; \
      op.y[i] = formula;                                \
    }                                                   \
    break;
#define REDUCE(name, formula)                                          \
  case DO_##name:                                                      \
    for (Size i = 0; i < op.count; i++) {                              \
      const double *row = first + i * op.length;                       \
      double y = op.kind == DO_argmax ? 0 : row[0], x;                 \
      for (Size k = 1; k < op.length; k++) x = row[k], y = formula;    \
      op.y[i] = y;                                                     \
    }                                                                  \
    break;
#define MOVE(name, Type)                                                                   \
  case DO_load_##name:                                                                     \
    for (Size i = 0; i < op.count; i++) op.y[i] = *(Type *)(places[i] + step * op.length); \
    break;                                                                                 \
  case DO_store_##name:                                                                    \
    for (Size i = 0; i < op.count; i++) *(Type *)(places[i] + step * op.length) = first[i]; \
    break;
    ELEMENTWISE(APPLY) REDUCTIONS(REDUCE) TYPES(MOVE)
    case DO_take:  // The index is kept within the source, as it may come from a NaN.
      for (Size i = 0; i < op.count; i++)
        op.y[i] = first[second[i] > 0 && second[i] < op.length ? (Size)second[i] : 0];
      break;
    case DO_argsort:
      for (Size at = 0; at < op.count; at += op.length) sort_row(op.y + at, first + at, op.length);
      break;
    case DO_matmul:
      row_product(op.y, first, op.operands[1], op.length, op.count);
  }
  if (op.rounds) ALONG(i, 0, op.count) op.y[i] = (float)op.y[i];
}
