/* Flies the drone of drone.py with the exported policy, and fails unless it ends near the middle. */
#include <math.h>
#include <stdio.h>

#include "policy.h"

static const float MASS = 1.2f, INERTIA = 0.02f, GRAVITY = 9.81f, DT = 0.04f;

int main(void)
{
    float sensors[POLICY_OBSERVATION_SIZE] = {1.5f, -1.0f, 0, 0, 0, 0};
    policy_real command[POLICY_ACTION_SIZE];
    policy_state state;

    policy_reset(&state);
    for (int step = 0; step < 150; step++) {
        if (policy_act(&state, sensors, command) != 0) return 1;

        /* On the device, this is where the motors are set and the sensors read. */
        sensors[3] += DT * -command[0] * sinf(sensors[2]) / MASS;
        sensors[4] += DT * (command[0] * cosf(sensors[2]) / MASS - GRAVITY);
        sensors[5] += DT * command[1] / INERTIA;
        for (int i = 0; i < 3; i++) sensors[i] += DT * sensors[i + 3];
    }
    float distance = hypotf(sensors[0], sensors[1]);
    printf("After six seconds, the drone is %.2f m from the middle.\n", distance);
    return distance > 0.5f;
}
