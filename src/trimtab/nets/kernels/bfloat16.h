// Products whose operands are rounded to bfloat16. Their sums stay float32.
// One instruction multiplies two pairs, and any two terms of a sum may form a pair.

#include "strips.h"

INLINED uint32_t rounded(const float *number) {
  uint32_t bits;
  memcpy(&bits, number, sizeof bits);
  return bits + 0x8000;  // The upper half is now rounded to nearest. Computed NaNs stay NaNs.
}

// Packs `count` numbers of `low` in pairs: the first `matched` with `high`, and the rest with 0.
INLINED void pair(Strip *out, const float *low, const float *high, Size count, Size matched) {
  uint32_t __attribute__((may_alias)) *pairs = (void *)out->at;
  if (matched == STRIP) {
    EACH(i) pairs[i] = rounded(low + i) >> 16 | (rounded(high + i) & 0xFFFF0000);
    return;
  }
  _Pragma("clang loop vectorize(assume_safety) vectorize_width(LANES) vectorize_predicate(enable)")
  for (int i = 0; i < count; i++)
    pairs[i] = rounded(low + i) >> 16 | (i < matched ? rounded(high + i) & 0xFFFF0000 : 0);
}

// Computes `product` with operands rounded to bfloat16. The row or column step of `a` must be 1.
INLINED void rounded_product(Strip *out, Matrix a, const Strip *b, Ends ends) {
  _Alignas(64) Strip left[STRIP], right[STRIP];
  ends.paired = 1;
  for (Size k = 0; k < a.columns; k += 2 * STRIP) {
    Size terms = least(2 * STRIP, a.columns - k), pairs = (terms + 1) / 2, whole = terms / 2;
    for (Size p = 0; p < pairs; p++)
      pair(right + p, b[k + p].at, b[k + pairs + p].at, STRIP, p < whole ? STRIP : 0);
    for (Size row = 0; row < a.rows; row += STRIP) {
      Size rows = least(STRIP, a.rows - row);
      const float *low = a.data + row * a.row_step + k * a.column_step;
      const float *high = low + pairs * a.column_step;
      Ends own = ends_from(ends, row, k == 0, k + terms == a.columns);
      if (a.row_step == 1) {
        for (Size p = 0, at = 0; p < pairs; p++, at += a.column_step)
          pair(left + p, low + at, high + at, rows, p < whole ? rows : 0);
        product(out + row, (Matrix){left->at, rows, pairs, 1, STRIP}, right, own);
      } else {
        for (Size r = 0, at = 0; r < rows; r++, at += a.row_step)
          pair(left + r, low + at, high + at, pairs, whole);
        product(out + row, (Matrix){left->at, rows, pairs, STRIP, 1}, right, own);
      }
    }
  }
}
