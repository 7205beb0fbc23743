// Arithmetic on strips. A strip holds one feature for STRIP rows of a batch, so every operation
// runs along the batch: a narrow layer wastes no vector lanes, and weights need no packing.

#include <stdint.h>
#include <string.h>

// A tile of ROWS x VECTORS sums stays in registers, with room left for its operands.
#if defined(__AVX512F__)
enum { LANES = 16, VECTORS = 4 };
#else
enum { LANES = 8, VECTORS = 2 };
#endif
enum { ROWS = 6, STRIP = 64 };

typedef int64_t Size;
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));
typedef struct {
  float at[STRIP];
} Strip;

typedef struct {
  const float *data;
  Size rows, columns, row_step, column_step;
} Matrix;

#if defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 8")
#endif
#define TILE UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < VECTORS; v++)
#define EACH(i) _Pragma("omp simd simdlen(LANES)") for (int i = 0; i < STRIP; i++)

static Size least(Size a, Size b) { return a < b ? a : b; }

static Size strips_in(Size count) { return (count + STRIP - 1) / STRIP; }

static inline __attribute__((always_inline)) void add_tile(Strip *out, Matrix a, const Strip *b,
                                                           int rows) {
  for (int first = 0; first < STRIP / LANES; first += VECTORS) {
    Vector sums[ROWS][VECTORS];
    TILE sums[r][v] = ((Vector *)out[r].at)[first + v];
    for (Size k = 0; k < a.columns; k++) {
      const float *column = a.data + k * a.column_step;
      __builtin_prefetch(column + 4 * ROWS * a.row_step);  // Processors do not foresee this stride.
      TILE sums[r][v] += column[r * a.row_step] * ((Vector *)b[k].at)[first + v];
    }
    TILE((Vector *)out[r].at)[first + v] = sums[r][v];
  }
}

// out [a.rows] += a @ b [a.columns]
static void add_product(Strip *out, Matrix a, const Strip *b) {
  // Each part of b fits in the nearest cache, and is used for all rows before the next.
  for (Size k = 0; k < a.columns; k += STRIP) {
    for (Size row = 0; row < a.rows;) {
      Matrix part = a;
      part.data += row * a.row_step + k * a.column_step;
      part.columns = least(STRIP, a.columns - k);
      Size rows = a.rows - row >= ROWS ? ROWS : least(2, a.rows - row);
      // With a constant height, a tile is unrolled into registers.
      if (rows == ROWS) add_tile(out + row, part, b + k, ROWS);
      else if (rows == 2) add_tile(out + row, part, b + k, 2);
      else add_tile(out + row, part, b + k, 1);
      row += rows;
    }
  }
}

// to [columns, rows] = from [rows, columns], where a step is the floats from row to row.
static void transpose(float *to, Size to_step, const float *from, Size step, Size rows,
                      Size columns) {
  Size whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (Size r = 0; r < whole_rows; r += 4) {
    for (Size c = 0; c < whole_columns; c += 4) {
      Quad q[4];
      UNROLLED for (int i = 0; i < 4; i++) q[i] = *(Quad *)(from + (r + i) * step + c);
      UNROLLED for (int twice = 0; twice < 2; twice++) {  // Interleaving twice transposes.
        Quad a = q[0], b = q[1], x = q[2], y = q[3];
        q[0] = (Quad){a[0], x[0], a[1], x[1]};
        q[1] = (Quad){a[2], x[2], a[3], x[3]};
        q[2] = (Quad){b[0], y[0], b[1], y[1]};
        q[3] = (Quad){b[2], y[2], b[3], y[3]};
      }
      UNROLLED for (int i = 0; i < 4; i++) *(Quad *)(to + (c + i) * to_step + r) = q[i];
    }
  }
  for (Size r = 0; r < rows; r++)
    for (Size c = r < whole_rows ? whole_columns : 0; c < columns; c++)
      to[c * to_step + r] = from[r * step + c];
}

// Strips [columns] of at most STRIP rows of an array. Those that are missing are 0.
static void to_strips(Strip *out, const float *array, Size rows, Size columns) {
  if (rows < STRIP) memset(out, 0, columns * sizeof *out);
  transpose(out->at, STRIP, array, columns, rows, columns);
}

static void from_strips(float *array, const Strip *strips, Size rows, Size columns) {
  transpose(array, columns, strips->at, STRIP, columns, rows);
}

static float total(Strip strip) {
  Quad *quads = (Quad *)strip.at, sum = {0};
  for (int i = 0; i < STRIP / 4; i += 4)
    sum += quads[i] + quads[i + 1] + (quads[i + 2] + quads[i + 3]);
  return sum[0] + sum[1] + (sum[2] + sum[3]);
}
