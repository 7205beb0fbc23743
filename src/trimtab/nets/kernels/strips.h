// Arithmetic on strips. A strip holds one feature for STRIP rows of a batch, so every operation
// runs along the batch: a narrow layer wastes no vector lanes, and weights need no packing.

#pragma once

#include <stdint.h>
#include <string.h>

// A tile of ROWS x VECTORS sums stays in registers, with room left for its operands.
#if defined(__AVX512F__)
enum { LANES = 16, VECTORS = 4 };
#elif defined(__AVX2__)
enum { LANES = 8, VECTORS = 2 };
#else
enum { LANES = 4, VECTORS = 4 };
#endif
enum { ROWS = 6, STRIP = 64 };

typedef int64_t Size;
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Mask __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));
typedef struct {
  float at[STRIP];
} Strip;

typedef struct {
  const float *data;
  Size rows, columns, row_step, column_step;
} Matrix;

#define UNROLLED _Pragma("clang loop unroll(full)")
#define INLINED static inline __attribute__((always_inline))
#define TILE UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < VECTORS; v++)
#define EACH(i) _Pragma("omp simd simdlen(LANES)") for (int i = 0; i < STRIP; i++)
#define ALONG(i, from, to) _Pragma("omp simd simdlen(LANES)") for (Size i = from; i < to; i++)

static Size least(Size a, Size b) { return a < b ? a : b; }

static Size strips_in(Size count) { return (count + STRIP - 1) / STRIP; }

// How a product initializes its sums, and what it does with them at the end.
typedef struct {
  int adds;           // Whether to add to what `out` holds.
  const float *bias;  // [a.rows] or NULL. It is used only if `adds` is 0.
  int rectifies;      // Whether to apply ReLU to the results.
  int paired;         // Each float of both operands holds two numbers in bfloat16.
} Ends;

// Adds the products of both halves of each pair.
INLINED Vector add_pairs(Vector sum, Vector a, Vector b) {
#if defined(__AVX512F__)
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else  // No faster than float32, but it lets any processor test the bfloat16 code.
  sum += (Vector)((Bits)a & 0xFFFF0000) * (Vector)((Bits)b & 0xFFFF0000);
  return sum + (Vector)((Bits)a << 16) * (Vector)((Bits)b << 16);
#endif
}

INLINED void tile(Strip *out, Matrix a, const Strip *b, int rows, Ends ends) {
  for (int first = 0; first < STRIP / LANES; first += VECTORS) {
    Vector sums[ROWS][VECTORS];
    if (ends.adds) TILE sums[r][v] = ((Vector *)out[r].at)[first + v];
    else TILE sums[r][v] = (ends.bias ? ends.bias[r] : 0) - (Vector){0};
    _Pragma("clang loop unroll_count(2)") for (Size k = 0; k < a.columns; k++) {
      const float *column = a.data + k * a.column_step;
      TILE {
        Vector left = column[r * a.row_step] - (Vector){0}, right = ((Vector *)b[k].at)[first + v];
        sums[r][v] = ends.paired ? add_pairs(sums[r][v], left, right) : sums[r][v] + left * right;
      }
    }
    if (ends.rectifies) TILE sums[r][v] = (Vector)((Mask)sums[r][v] & ~(sums[r][v] < 0));
    TILE((Vector *)out[r].at)[first + v] = sums[r][v];
  }
}

// Returns the Ends for the rows from `row` on, in one of the partial products that form the whole.
INLINED Ends ends_from(Ends ends, Size row, int is_first, int is_last) {
  const float *bias = ends.bias ? ends.bias + row : NULL;
  return (Ends){ends.adds || !is_first, bias, ends.rectifies && is_last, ends.paired};
}

// out [a.rows] = a @ b [a.columns]. It is inlined, so that a step of `a` becomes a constant.
INLINED void product(Strip *out, Matrix a, const Strip *b, Ends ends) {
  // Each part of b fits in the nearest cache, and is used for all rows before the next.
  for (Size k = 0; k < a.columns; k += STRIP) {
    for (Size row = 0, rows; row < a.rows; row += rows) {
      Matrix part = a;
      part.data += row * a.row_step + k * a.column_step;
      part.columns = least(STRIP, a.columns - k);
      Ends own = ends_from(ends, row, k == 0, k + STRIP >= a.columns);
      // A constant height lets a tile unroll into registers. Short tiles stall, so 8 is 4 + 4.
      Size left = a.rows - row;
      if (left >= ROWS && left != 8) tile(out + row, part, b + k, rows = ROWS, own);
      else if (left >= 4) tile(out + row, part, b + k, rows = 4, own);
      else if (left == 3) tile(out + row, part, b + k, rows = 3, own);
      else tile(out + row, part, b + k, rows = 1, own);
    }
  }
}

#define ZIP4(n, i) i, n + i, i + 1, n + i + 1
#define ZIP8(n, i) ZIP4(n, i), ZIP4(n, i + 2)
#define ZIP16(n, i) ZIP8(n, i), ZIP8(n, i + 4)
// Transposes by squares of n x n, of which the last in each direction may overlap its neighbor.
// Interleaving a square's upper and lower rows log2(n) times transposes it.
#define BY_SQUARES(n)                                                                   \
  if (n <= LANES && n <= rows && n <= columns) {                                        \
    typedef float Row __attribute__((vector_size(4 * n), aligned(4), may_alias));       \
    for (Size top = 0; top < rows; top += n) {                                          \
      for (Size left = 0; left < columns; left += n) {                                  \
        Size r = least(top, rows - n), c = least(left, columns - n);                    \
        Row a[n], b[n];                                                                 \
        UNROLLED for (int i = 0; i < n; i++) a[i] = *(Row *)(from + (r + i) * step + c); \
        UNROLLED for (int round = 1; round < n; round *= 2) {                           \
          UNROLLED for (int i = 0; i < n / 2; i++) {                                    \
            b[2 * i] = __builtin_shufflevector(a[i], a[i + n / 2], ZIP##n(n, 0));       \
            b[2 * i + 1] = __builtin_shufflevector(a[i], a[i + n / 2], ZIP##n(n, n / 2)); \
          }                                                                             \
          UNROLLED for (int i = 0; i < n; i++) a[i] = b[i];                             \
        }                                                                               \
        UNROLLED for (int i = 0; i < n; i++) *(Row *)(to + (c + i) * to_step + r) = a[i]; \
      }                                                                                 \
    }                                                                                   \
    return;                                                                             \
  }

// to [columns, rows] = from [rows, columns]. A step is the number of floats from row to row.
static void transpose(float *to, Size to_step, const float *from, Size step, Size rows,
                      Size columns) {
  BY_SQUARES(16) BY_SQUARES(8) BY_SQUARES(4)
  for (Size c = 0; c < columns; c++)
    for (Size r = 0; r < rows; r++) to[c * to_step + r] = from[r * step + c];
}

// Transposes at most STRIP rows of an array into strips [columns], padding missing rows with 0.
static void to_strips(Strip *out, const float *array, Size rows, Size columns) {
  if (rows < STRIP) memset(out, 0, columns * sizeof *out);
  transpose(out->at, STRIP, array, columns, rows, columns);
}

static void from_strips(float *array, const Strip *strips, Size rows, Size columns) {
  transpose(array, columns, strips->at, STRIP, columns, rows);
}

// The order of this sum is the same for every width of vector, so all builds give the same bits.
INLINED float total(Strip strip) {
  UNROLLED for (int half = STRIP / 2; half; half /= 2)
    UNROLLED for (int i = 0; i < half; i++) strip.at[i] += strip.at[half + i];
  return strip.at[0];
}
