// The functions that the library exports.

#include "acting.h"
#include "atoms.h"
#include "convolution.h"
#include "optimizer.h"
#include "passes.h"
#include "sum_tree.h"

#if defined(__AVX512F__)
#include <cpuid.h>
#endif

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED
#endif

// Splits words [N] into consecutive arrays.
static void split(const Call *call) {
  const float *words = in(call, 0);
  for (Size i = 0, count; i < call->results; i++, words += count)
    memcpy(out(call, i), words, 4 * (count = elements(call, result(call, i))));
}

// Joins arrays into words [N]. The first operand is a scalar that only reveals vmap's axes.
static void join(const Call *call) {
  float *words = out(call, 0);
  for (Size i = 1, count; i < call->operands; i++, words += count)
    memcpy(words, in(call, i), 4 * (count = elements(call, operand(call, i))));
}

// The kernels, each with the rank of its first operand. `loading.py` lists the same names.
#define KERNELS(WITH)                                                                    \
  WITH(forward, 2) WITH(backward, 2) WITH(gradients, 3) WITH(convolve, 4)                \
  WITH(convolve_back, 4) WITH(adam, 0) WITH(soft_update, 0) WITH(project, 2)             \
  WITH(find_leaves, 1) WITH(assign_leaves, 1) WITH(split, 1) WITH(join, 0)

#define HANDLER(kernel, first_rank)                                    \
  EXPORTED XLA_FFI_Error *trimtab_##kernel(XLA_FFI_CallFrame *frame) { \
    return handle(frame, kernel, first_rank);                          \
  }

KERNELS(HANDLER)

EXPORTED void trimtab_act(const Stage *stages) { act(stages); }

// True only on AMD. Intel's processors have the instruction too, but are faster in float32.
EXPORTED int trimtab_gains_from_bfloat16(void) {
#if defined(__AVX512F__)
  unsigned a, b, c, d;
  __cpuid(0, a, b, c, d);
  if (b != signature_AMD_ebx) return 0;
  __cpuid_count(7, 1, a, b, c, d);
  return (a & bit_AVX512BF16) != 0;
#else
  return 0;
#endif
}
