// The functions that the library exports.

#include "atoms.h"
#include "convolution.h"
#include "mailbox.h"
#include "optimizer.h"
#include "passes.h"
#include "routine.h"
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
  WITH(forward, 2) WITH(backward, 3) WITH(gradients, 4) WITH(convolve, 4)                \
  WITH(convolve_back, 4) WITH(adam, 0) WITH(soft_update, 0) WITH(project, 2)             \
  WITH(find_leaves, 1) WITH(assign_leaves, 1) WITH(split, 1) WITH(join, 0)               \
  WITH(exchange, 0)

#define HANDLER(kernel, first_rank)                                    \
  EXPORTED XLA_FFI_Error *trimtab_##kernel(XLA_FFI_CallFrame *frame) { \
    return handle(frame, kernel, first_rank);                          \
  }

KERNELS(HANDLER)

EXPORTED const char *trimtab_operations(void) { return OPERATIONS(NAME, NAMES); }

EXPORTED void trimtab_operate(const Operation *operations, Size count, Size step) {
  for (Size i = 0; i < count; i++) operate(operations[i], step);
}

EXPORTED int trimtab_claim(int32_t ticket, const void *block, void *answer) {
  return claim(ticket, block, answer);
}

EXPORTED int trimtab_post(int32_t ticket) { return passes(ticket + WAITING, ticket + POSTED); }

EXPORTED int trimtab_release(int32_t ticket) {
  return passes(ticket + LEARNING, 0) || passes(ticket + WAITING, 0);
}

EXPORTED int trimtab_await(int32_t ticket) { return await(ticket); }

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
