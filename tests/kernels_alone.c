// Runs one kernel without XLA, so that an emulator can. Its name is the argument.
// Reads the table, and then the operands and the results, each with its first contents.
// Writes the results.

#include <stdio.h>
#include <stdlib.h>

#include "handlers.c"

static void *taken(Size bytes) {
  void *data = malloc(bytes);
  if (fread(data, 1, bytes, stdin) != bytes) exit(1);
  return data;
}

static Size number(void) { return *(Size *)taken(sizeof(Size)); }

static Size bytes_of(XLA_FFI_Buffer *buffer) {
  return elements(&(Call){0}, buffer) * (holds_bytes(buffer) ? 1 : 4);
}

static void **buffers(Size count) {
  void **all = malloc(count * sizeof *all);
  for (Size i = 0; i < count; i++) {
    XLA_FFI_Buffer *buffer = all[i] = calloc(1, sizeof *buffer);
    buffer->dtype = number() == 1 ? XLA_FFI_DataType_U8 : XLA_FFI_DataType_F32;
    buffer->rank = number();
    buffer->dims = taken(buffer->rank * sizeof(Size));
    buffer->data = taken(bytes_of(buffer));
  }
  return all;
}

int main(int count, char **words) {
  XLA_FFI_Array table = {.size = number()};
  table.data = taken(4 * table.size);
  XLA_FFI_CallFrame frame = {.attrs.attrs = (void *[]){&table}};
  frame.args.size = number(), frame.args.args = buffers(frame.args.size);
  frame.rets.size = number(), frame.rets.rets = buffers(frame.rets.size);
#define RUN(kernel, first_rank) \
  if (!strcmp(words[1], #kernel)) trimtab_##kernel(&frame);
  KERNELS(RUN)
  for (XLA_FFI_Buffer **each = (void *)frame.rets.rets; frame.rets.size--; each++)
    fwrite((*each)->data, 1, bytes_of(*each), stdout);
}
