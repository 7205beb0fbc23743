// The projection of a distribution onto its atoms, as `Atoms.project` defines it.

#include <math.h>

#include "call.h"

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

// probabilities [B, N], points [B, N] -> probabilities [B, N]
static void project(const Call *call) {
  Atoms atoms = *(const Atoms *)call->table;
  Size count = side(call, operand(call, 0), 1), size = elements(call, operand(call, 0));
  const float *mass = in(call, 0), *points = in(call, 1);
  float *sums = memset(out(call, 0), 0, size * sizeof(float)), gaps = count - 1;
  // Work across rows: adjacent points of one row often add to the same atom, which would stall.
  for (Size first = 0; first < size; first += STRIP * count) {
    Size rows = least(STRIP, (size - first) / count);
    for (Size at = first; at < first + count; at++) {
      Strip point = {0}, upper_share;
      int32_t below[STRIP];
      for (Size r = 0; r < rows; r++) point.at[r] = points[at + r * count];
      EACH(i) {
        float x = point.at[i];
        x = x < atoms.low ? atoms.low : x > atoms.high ? atoms.high : x;
        float place = floorf(share_of(atoms, x) * gaps);
        place = place > 0 ? place < gaps ? place : gaps - 1 : 0;  // A NaN stays within the row.
        float lower = value_at(atoms, place / gaps), upper = value_at(atoms, (place + 1) / gaps);
        float share = (x - lower) / (upper - lower);
        upper_share.at[i] = share < 0 ? 0 : share > 1 ? 1 : share;
        below[i] = place;
      }
      for (Size r = 0; r < rows; r++) {
        float *pair = sums + first + r * count + below[r], own = mass[at + r * count];
        float above = own * upper_share.at[r];
        pair[0] += own - above, pair[1] += above;
      }
    }
  }
}
