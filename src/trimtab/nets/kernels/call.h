// Gives access to the operands and results of one call from XLA.
// Under vmap a call has several lanes, along the leading axes of all buffers, which run in turn.

#pragma once

#include "strips.h"
#include "xla/ffi/api/c_api.h"

typedef struct {
  XLA_FFI_CallFrame *frame;
  Size axes, lanes, lane;  // `axes` counts the leading axes that vmap added.
  Size operands, results;
  const void *table;  // Constants that were fixed at compile time.
  Size table_bytes;
} Call;

static const XLA_FFI_Buffer *operand(const Call *call, Size i) { return call->frame->args.args[i]; }

static const XLA_FFI_Buffer *result(const Call *call, Size i) { return call->frame->rets.rets[i]; }

static Size rank(const Call *call, const XLA_FFI_Buffer *buffer) {
  return buffer->rank - call->axes;
}

static Size side(const Call *call, const XLA_FFI_Buffer *buffer, Size axis) {
  return buffer->dims[call->axes + axis];
}

static Size elements(const Call *call, const XLA_FFI_Buffer *buffer) {
  Size count = 1;
  for (Size axis = 0; axis < rank(call, buffer); axis++) count *= side(call, buffer, axis);
  return count;
}

static int holds_bytes(const XLA_FFI_Buffer *buffer) { return buffer->dtype == XLA_FFI_DataType_U8; }

// Returns the current lane's part of a buffer. Elements are either bytes or 32 bits.
static void *own_part(const Call *call, const XLA_FFI_Buffer *buffer) {
  return (char *)buffer->data + call->lane * elements(call, buffer) * (holds_bytes(buffer) ? 1 : 4);
}

static void *in(const Call *call, Size i) { return own_part(call, operand(call, i)); }

static void *out(const Call *call, Size i) { return own_part(call, result(call, i)); }

static int answers_for_metadata(XLA_FFI_CallFrame *frame) {
  // Every extension begins with `extension_base`, whose type JAX 0.10 and 0.12 name differently.
  XLA_FFI_Metadata_Extension *question = (void *)frame->extension_start;
  if (!question || question->extension_base.type != XLA_FFI_Extension_Metadata) return 0;
  XLA_FFI_Api_Version version = {sizeof version, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
  // An XLA older than the header would refuse the header's version, though nothing new is used.
  if (frame->api)
    version.minor_version = least(version.minor_version, frame->api->api_version.minor_version);
  question->metadata->api_version = version;
  question->metadata->traits = 0;
  return 1;
}

// Runs the kernel for each lane. `first_rank` is the first operand's rank without vmap.
static XLA_FFI_Error *handle(XLA_FFI_CallFrame *frame, void kernel(const Call *), Size first_rank) {
  if (answers_for_metadata(frame)) return NULL;
  const XLA_FFI_Array *table = frame->attrs.attrs[0];
  const XLA_FFI_Buffer *first = frame->args.args[0];
  Call call = {frame, first->rank - first_rank, 1, 0, frame->args.size, frame->rets.size};
  call.table = table->data, call.table_bytes = 4 * table->size;
  for (Size axis = 0; axis < call.axes; axis++) call.lanes *= first->dims[axis];
  for (; call.lane < call.lanes; call.lane++) kernel(&call);
  return NULL;
}
