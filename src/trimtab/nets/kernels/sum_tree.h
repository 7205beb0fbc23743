// Draws from the sum tree of priorities and updates it, as `replay/sum_tree.py` defines.
// The tree's levels are [nodes, CHILDREN], from the root to the leaves.

#include <math.h>

#include "call.h"

enum { CHILDREN = 32 };

static float node_sum(const float *children) {
  const Quad *quads = (const Quad *)children;
  Quad sum = {0};
  for (int i = 0; i < CHILDREN / 4; i += 2) sum += quads[i] + quads[i + 1];
  return sum[0] + sum[1] + (sum[2] + sum[3]);
}

// shares [B], levels -> leaves [B], their values [B]
static void find_leaves(const Call *call) {
  Size count = elements(call, operand(call, 0));
  const float *shares = in(call, 0);
  int32_t *nodes = out(call, 0);
  float *masses = out(call, 1), all = node_sum(in(call, 1));
  for (Size row = 0; row < count; row++) nodes[row] = 0, masses[row] = shares[row] * all;
  for (Size depth = 1; depth < call->operands; depth++) {
    const float *level = in(call, depth);
    Size last = side(call, operand(call, depth), 0) - 1;
    for (Size row = 0; row < count; row++) {
      Size node = least(nodes[row], last), slot = 0;
      const float *children = level + node * CHILDREN;
      float before = 0, start = 0;
      // Take the last nonempty child that starts within the mass, so rounding cannot overshoot.
      for (int i = 0; i < CHILDREN && before <= masses[row]; before += children[i++])
        if (children[i] > 0) slot = i, start = before;
      nodes[row] = node * CHILDREN + slot;
      masses[row] = depth + 1 < call->operands ? masses[row] - start : children[slot];
    }
  }
}

// leaves [B], values [B], levels -> the levels, in place
static void assign_leaves(const Call *call) {
  Size count = elements(call, operand(call, 0)), deepest = call->results - 1;
  const uint32_t *leaves = in(call, 0);
  const float *values = in(call, 1);
  float *level = out(call, deepest);
  Size size = elements(call, result(call, deepest));
  for (Size row = 0; row < count; row++)
    if (leaves[row] < size) level[leaves[row]] = 0;
  for (Size row = 0; row < count; row++)
    if (leaves[row] < size && (values[row] > level[leaves[row]] || isnan(values[row])))
      level[leaves[row]] = values[row];
  for (Size depth = deepest - 1, span = CHILDREN; depth >= 0; depth--, span *= CHILDREN) {
    float *parents = out(call, depth);
    for (Size row = 0; row < count; row++) {
      Size node = leaves[row] >> __builtin_ctzll(span);
      if (leaves[row] < size) parents[node] = node_sum(level + node * CHILDREN);
    }
    level = parents;
  }
}
