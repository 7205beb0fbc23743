/* Runs the heater of heater.py through ten minutes of jumps in demand: with the PID alone, and then with the
 * exported policy's correction. */
#include <math.h>
#include <stdio.h>

#include "policy.h"

static const float FLOWS[] = {1, 1.4f, 0.8f, 1.2f, 0.6f, 1.1f, 0.9f, 1.3f, 0.7f, 1, 1.4f, 1};

typedef struct {
    float integral, last, slope;
} pid;

static float pid_act(pid *self, float temperature, float setpoint)
{
    self->slope += 0.5f * (temperature - self->last - self->slope);
    self->last = temperature;
    const float error = setpoint - temperature;
    const float valve = self->integral + 4.41f * (error - 4.01f * self->slope);
    if (valve >= 0 && valve <= 100) self->integral += 4.41f * error / 7.15f;
    return fminf(fmaxf(valve, 0), 100);
}

static float cost(int corrects)
{
    float temperature = 55, setpoint = 55, pipe[5] = {168, 168, 168, 168, 168}, total = 0;
    pid controller = {53, temperature, 0};
    policy_state state;

    policy_reset(&state);
    for (int second = 0; second < 600; second++) {
        const float flow = FLOWS[second / 50];
        const float sensors[POLICY_OBSERVATION_SIZE] = {temperature, setpoint, flow};
        policy_real valve = pid_act(&controller, temperature, setpoint), corrected;

        if (corrects && policy_act(&state, sensors, &valve, &corrected) == 0 && !state.outside)
            valve = corrected;
        else
            policy_track(&state, sensors, &valve, &valve); /* The PID carries on alone. */

        /* On the device, this is where the valve is set and the sensors are read. */
        temperature += (pipe[second % 5] / 4.2f - flow * (temperature - 15)) / 40;
        pipe[second % 5] = 600 * (valve / 100) * (valve / 100);
        total += (temperature - setpoint) * (temperature - setpoint);
    }
    return total;
}

int main(void)
{
    const float alone = cost(0), corrected = cost(1);
    printf("Squared error: %.0f with the PID, and %.0f with the policy.\n", alone, corrected);
    return 0;
}
