// Runs the kernels without XLA, so that an emulator can.
// Reads: depth, batch, tape length, blocks, x, dy, parameters. Writes: y, dx, their gradients.

#include <stdio.h>

#include "handlers.c"

static void *taken(Size count) {
  void *words = malloc(4 * count);
  if (fread(words, 4, count, stdin) != count) exit(1);
  return words;
}

int main(void) {
  int32_t *header = taken(3);
  Size depth = header[0], batch = header[1], strips = strips_in(batch), length = header[2];
  Block *blocks = taken(depth * sizeof(Block) / 4);
  Size inputs = batch * blocks[0].inputs, outputs = batch * blocks[depth - 1].width;
  float *x = taken(inputs), *dy = taken(outputs), *y = malloc(4 * outputs), *dx = malloc(4 * inputs);
  float *tapes = malloc(strips * length * sizeof(Strip));
  float *slopes = malloc(strips * length * sizeof(Strip));
  Call ahead = {blocks, depth, batch, strips, length, {x}, {tapes, y}};
  Call back = {blocks, depth, batch, strips, length, {dy, tapes}, {slopes, dx}, 1};
  Call last = {blocks, depth, batch, strips, length, {tapes, slopes}};
  Size sizes[MOST_BUFFERS], count = 0, parts = 0;
  for (Block *block = blocks; block < blocks + depth; block++) {
    for (int i = 0; i < (has_norm(*block) ? 4 : 2); i++, count++) {
      sizes[count] = block->width * (i ? 1 : block->inputs);
      ahead.in[1 + count] = back.in[2 + count] = taken(sizes[count]);
      last.out[count] = malloc(4 * sizes[count]);
    }
    parts += strips_in(block->width);
  }
  for (Size strip = 0; strip < strips; strip++) forward(&ahead, strip), backward(&back, strip);
  for (Size part = 0; part < parts; part++) gradients(&last, part);
  fwrite(y, 4, outputs, stdout);
  fwrite(dx, 4, inputs, stdout);
  for (Size i = 0; i < count; i++) fwrite(last.out[i], 4, sizes[i], stdout);
}
