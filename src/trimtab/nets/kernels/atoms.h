// The projection of a distribution onto its atoms, as `Atoms.project` defines it.

#include <math.h>

#include "threads.h"

// As `shortcuts.project` packs it. With a reach, atoms are denser near 0; else evenly spaced.
typedef struct {
  float low, high, reach;
} Atoms;

INLINED float value_at(Atoms atoms, float share) {
  float signed_share = 2 * share - 1;
  return atoms.reach ? atoms.reach * signed_share * fabsf(signed_share)
                     : atoms.low + (atoms.high - atoms.low) * share;
}

INLINED float share_of(Atoms atoms, float value) {
  return atoms.reach ? (1 + copysignf(sqrtf(fabsf(value) * (1 / atoms.reach)), value)) / 2
                     : (value - atoms.low) * (1 / (atoms.high - atoms.low));
}

enum { PROJECT_WORK = 150 };  // The cost of one point, in multiplications.

// Works across rows: adjacent points of one row often add to the same atom, which would stall.
static void project_strip(const void *subject, Size strip) {
  typedef float Pair __attribute__((vector_size(8), aligned(4), may_alias));
  const Call *call = subject;
  Atoms atoms = *(const Atoms *)call->table;
  Size count = side(call, operand(call, 0), 1), first = strip * STRIP * count;
  Size rows = least(STRIP, side(call, operand(call, 0), 0) - strip * STRIP);
  const float *masses = (float *)in(call, 0) + first, *points = (float *)in(call, 1) + first;
  float *sums = memset((float *)out(call, 0) + first, 0, 4 * rows * count), gaps = count - 1;
  _Alignas(64) Strip point[LANES] = {0}, mass[LANES] = {0};
  for (Size column = 0; column < count; column += LANES) {
    Size columns = least(LANES, count - column);
    transpose(point->at, STRIP, points + column, count, rows, columns);
    transpose(mass->at, STRIP, masses + column, count, rows, columns);
    for (Size c = 0; c < columns; c++) {
      _Alignas(64) float parts[2 * STRIP];
      _Alignas(64) int32_t below[STRIP];
      EACH(i) {
        float x = point[c].at[i];
        x = x < atoms.low ? atoms.low : x > atoms.high ? atoms.high : x;
        float place = floorf(share_of(atoms, x) * gaps);
        place = place > 0 ? place < gaps ? place : gaps - 1 : 0;  // A NaN stays within the row.
        float lower = value_at(atoms, place / gaps), upper = value_at(atoms, (place + 1) / gaps);
        float share = (x - lower) / (upper - lower);
        float above = mass[c].at[i] * (share < 0 ? 0 : share > 1 ? 1 : share);
        parts[2 * i] = mass[c].at[i] - above, parts[2 * i + 1] = above;
        below[i] = (int32_t)place + i * (int32_t)count;
      }
      for (Size r = 0; r < rows; r++) *(Pair *)(sums + below[r]) += ((Pair *)parts)[r];
    }
  }
}

// probabilities [B, N], points [B, N] -> probabilities [B, N]
static void project(const Call *call) {
  Size work = PROJECT_WORK * elements(call, operand(call, 0));
  share(call, project_strip, call, strips_in(side(call, operand(call, 0), 0)), work);
}
