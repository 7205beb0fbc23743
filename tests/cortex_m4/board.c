/* Starts a Cortex-M4 with its FPU on, and runs the policy over a table of steps. Each action is
 * printed by semihosting, as the bits of its floats and then the status and `outside`. The last
 * word is the result of the export's own check. */
#include <stdint.h>
#include <string.h>

#include "policy.h"
#include "steps.h"

static void ask_host(int operation, const void *argument)
{
    __asm__ volatile("mov r0, %0; mov r1, %1; bkpt 0xab" : : "r"(operation), "r"(argument)
                     : "r0", "r1", "memory");
}

static void print(uint32_t word)
{
    char text[10] = {[8] = ' '};
    for (int i = 0; i < 8; i++) text[i] = "0123456789abcdef"[word >> (28 - 4 * i) & 15];
    ask_host(0x04, text);
}

__attribute__((noinline)) static void play(void)
{
    policy_state state;
    policy_real action[POLICY_ACTION_SIZE];
    uint32_t bits;

    policy_reset(&state);
    for (unsigned t = 0; t < sizeof steps / sizeof steps[0]; t++) {
        const int status = policy_act(&state, steps[t], steps[t] + POLICY_OBSERVATION_SIZE, action);
        for (int i = 0; i < POLICY_ACTION_SIZE; i++) {
            memcpy(&bits, &action[i], sizeof bits);
            print(bits);
        }
        print(status);
        print(state.outside);
    }
    print(policy_check());
}

void start(void)
{
    *(volatile uint32_t *)0xE000ED88 |= 0xF << 20;
    __asm__ volatile("dsb; isb");
    play();
    ask_host(0x18, (void *)0x20026);
}

__attribute__((section(".vectors"))) const uintptr_t vectors[] = {0x20010000, (uintptr_t)start};
