// Passes blocks to a compiled program that is still running, which saves a call and its wake-ups.
// Python's thread works on the kernels' tasks while it waits. Neither side polls for long, so a
// slow simulator costs no core, and the program ends by itself.

#include "threads.h"

enum { LEARNING = 1, ANSWERING, WAITING, POSTED };  // The `turn` is a ticket plus one of these.

static struct {
  _Atomic int32_t turn;  // 0 while nobody holds the mailbox.
  const void *block;
  void *answer;
} mailbox;

static int passes(int32_t from, int32_t to) {
  if (!atomic_compare_exchange_strong(&mailbox.turn, &from, to)) return 0;
  board.helpers += !from - !to;  // The holder's thread takes the place of one from XLA's pool.
  return 1;
}

// Takes the mailbox for a program that is about to be called, unless another holds it.
static int claim(int32_t ticket, const void *block, void *answer) {
  if (!passes(0, ticket + LEARNING)) return 0;
  mailbox.block = block, mailbox.answer = answer;
  return 1;
}

// Returns 1 once the answer is there, or gives the mailbox up if the kernels have had no tasks.
static int await(int32_t ticket) {
  for (int idle = 0;; sched_yield()) {
    int32_t turn = mailbox.turn - ticket;
    if (turn != LEARNING && turn != ANSWERING && turn != POSTED) return 1;
    idle = take_tasks() ? 0 : idle + 1;
    if (idle > PATIENCE && passes(ticket + LEARNING, 0)) return 0;
  }
}

// ticket, answer -> the next block, and whether there is one
static void exchange(const Call *call) {
  int32_t ticket = *(int32_t *)in(call, 0), *goes_on = out(call, 1);
  if (!(*goes_on = passes(ticket + LEARNING, ticket + ANSWERING))) return;
  memcpy(mailbox.answer, in(call, 1), 4 * elements(call, operand(call, 1)));
  mailbox.turn = ticket + WAITING;
  for (int idle = 0; idle < 2 * PATIENCE && mailbox.turn == ticket + WAITING; idle++) sched_yield();
  passes(ticket + WAITING, 0);
  if (!(*goes_on = mailbox.turn == ticket + POSTED)) return;
  memcpy(out(call, 0), mailbox.block, 4 * elements(call, result(call, 0)));
  mailbox.turn = ticket + LEARNING;
}
