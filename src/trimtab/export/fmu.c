/* An FMI 2.0 co-simulation around the policy. The importer brings fmi2Functions.h.
 *
 * A sample is taken at the first communication point at or after the time when it is due, from
 * the inputs at that point. Only fmi2DoStep moves the state on. Outputs that are read between
 * setting the inputs and that call come from a copy, so a master may set and read them many times.
 */
#include <math.h>
#include <string.h>

#include "fmi2Functions.h"

#define SLACK (1e-5 * PERIOD) /* For the rounding of a master's clock. */

/* All that fmi2GetFMUstate saves. It has no pointers, so its bytes are its serialization. */
typedef struct {
    char guid[sizeof GUID];
    double values[VARIABLES]; /* By value reference. */
    double time, due;
    int has_new_inputs;
    POLICY(state) policy;
} Snapshot;

typedef struct {
    Snapshot now, ahead;
    int is_ahead_current, has_warned_of_step;
    fmi2CallbackFunctions functions;
    char *name;
} Instance;

static fmi2Status tell(fmi2Component c, fmi2Status status, const char *message)
{
    const Instance *m = (const Instance *)c;
    const char *category = status == fmi2Error ? "logStatusError" : "logStatusWarning";
    if (m && m->functions.logger)
        m->functions.logger(m->functions.componentEnvironment, m->name, status, category, message);
    return status;
}

static void sample(Snapshot *s)
{
    double *const v = s->values;
    READING observation[BASELINE];
    POLICY(real) action[ACTIONS], baseline[ACTIONS];

    for (int i = 0; i < BASELINE; i++) observation[i] = (READING)v[i];
    for (int i = 0; i < APPLIED - BASELINE; i++) baseline[i] = (POLICY(real))v[BASELINE + i];
    for (int i = 0; i < ACTIONS; i++) action[i] = (POLICY(real))v[APPLIED + i];
    (void)baseline;
    if (v[RESET] != 0) POLICY(reset)(&s->policy);
    if (v[TRACKING] != 0) v[REFUSED] = POLICY(track)(&s->policy, GIVEN, action);
    else v[REFUSED] = POLICY(act)(&s->policy, GIVEN, action);
    if (v[REFUSED] != 0) return;
    for (int i = 0; i < ACTIONS; i++)
        v[ACTION + i] = fmin(fmax((double)action[i], low[i]), high[i]);
    v[OUTSIDE] = s->policy.outside;
    v[REJECTED] = s->policy.rejected;
}

static void take_due_samples(Snapshot *s)
{
    while (s->due <= s->time + SLACK) {
        sample(s);
        /* Counting on from the master's time keeps the two clocks from drifting apart. */
        s->due = (s->due >= s->time - SLACK ? s->time : s->due) + PERIOD;
    }
}

/* Returns the values that the master sees. Until it sets an input, those of the last step hold. */
static const double *shown(Instance *m)
{
    if (!m->now.has_new_inputs) return m->now.values;
    if (!m->is_ahead_current) {
        m->ahead = m->now;
        take_due_samples(&m->ahead);
        m->is_ahead_current = 1;
    }
    return m->ahead.values;
}

static fmi2Status move_to(Instance *m, double time)
{
    if (!(fabs(time) < 1e14 * PERIOD))
        return tell(m, fmi2Error, "The time is too large for the sampling period, or not finite.");
    m->now.time = time;
    m->is_ahead_current = 0;
    return fmi2OK;
}

fmi2Status fmi2DoStep(fmi2Component c, fmi2Real time, fmi2Real step, fmi2Boolean is_final)
{
    Instance *const m = (Instance *)c;
    const int was_refused = m->now.values[REFUSED] != 0;
    fmi2Status status = fmi2OK;

    (void)is_final;
    if (!(step >= 0) || time < m->now.time - PERIOD / 2)
        return tell(m, fmi2Error, "Time cannot go back, except by fmi2SetFMUstate or fmi2Reset.");
    if (move_to(m, time) != fmi2OK) return fmi2Error;
    take_due_samples(&m->now);
    m->now.has_new_inputs = 0;
    if (m->now.values[REFUSED] != 0 && !was_refused)
        status = tell(m, fmi2Warning, "An input is not finite or not one of its choices, or the "
                      "action would be NaN. The outputs are held while `refused` is true.");
    if (step > PERIOD + SLACK && !m->has_warned_of_step)
        status = tell(m, fmi2Warning, "The communication step is longer than the sampling period "
                      "of " PERIOD_TEXT " s. The policy makes up the samples from one reading, and "
                      "the plant misses some actions, so this is not the loop that was trained.");
    m->has_warned_of_step |= step > PERIOD + SLACK;
    return move_to(m, time + step) == fmi2OK ? status : fmi2Error;
}

fmi2Status fmi2Reset(fmi2Component c)
{
    Instance *const m = (Instance *)c;
    memset(&m->now, 0, sizeof m->now);
    memcpy(m->now.guid, GUID, sizeof GUID);
    memcpy(m->now.values, starts, sizeof starts);
    POLICY(reset)(&m->now.policy);
    m->now.has_new_inputs = 1;
    m->is_ahead_current = m->has_warned_of_step = 0;
    return fmi2OK;
}

fmi2Component fmi2Instantiate(fmi2String name, fmi2Type type, fmi2String guid, fmi2String resources,
                              const fmi2CallbackFunctions *functions, fmi2Boolean is_visible,
                              fmi2Boolean logs)
{
    Instance *m;

    (void)resources, (void)is_visible, (void)logs;
    if (!(name && guid && functions && functions->allocateMemory && functions->freeMemory))
        return NULL;
    if (!(m = (Instance *)functions->allocateMemory(1, sizeof *m + strlen(name) + 1))) return NULL;
    memcpy((void *)&m->functions, functions, sizeof *functions);
    m->name = (char *)memcpy((void *)(m + 1), name, strlen(name) + 1);
    fmi2Reset(m);
    if (type == fmi2CoSimulation && !strcmp(guid, GUID)) return m;
    tell(m, fmi2Error, "This is a co-simulation with the GUID " GUID ".");
    fmi2FreeInstance(m);
    return NULL;
}

void fmi2FreeInstance(fmi2Component c)
{
    if (c) ((Instance *)c)->functions.freeMemory(c);
}

fmi2Status fmi2SetupExperiment(fmi2Component c, fmi2Boolean has_tolerance, fmi2Real tolerance,
                               fmi2Real start, fmi2Boolean has_stop, fmi2Real stop)
{
    (void)has_tolerance, (void)tolerance, (void)has_stop, (void)stop;
    ((Instance *)c)->now.due = start;
    return move_to((Instance *)c, start);
}

/* `kinds` has the first letter of each variable's type. The inputs come before ACTION. */
#define ACCESSORS(get, set, Type, kind)                                                          \
    fmi2Status get(fmi2Component c, const fmi2ValueReference at[], size_t n, Type values[])      \
    {                                                                                            \
        Instance *const m = (Instance *)c;                                                       \
        for (size_t i = 0; i < n; i++) {                                                         \
            if (at[i] >= VARIABLES || kinds[at[i]] != kind)                                      \
                return tell(c, fmi2Error, "No " #Type " has this value reference.");             \
            values[i] = (Type)(at[i] < ACTION ? m->now.values : shown(m))[at[i]];                \
        }                                                                                        \
        return fmi2OK;                                                                           \
    }                                                                                            \
    fmi2Status set(fmi2Component c, const fmi2ValueReference at[], size_t n, const Type values[]) \
    {                                                                                            \
        Instance *const m = (Instance *)c;                                                       \
        for (size_t i = 0; i < n; i++) {                                                         \
            if (at[i] >= ACTION || kinds[at[i]] != kind)                                         \
                return tell(c, fmi2Error, "No " #Type " input has this value reference.");       \
            m->now.values[at[i]] = kind == 'B' ? values[i] != 0 : values[i];                     \
            m->now.has_new_inputs = 1;                                                           \
            m->is_ahead_current = 0;                                                             \
        }                                                                                        \
        return fmi2OK;                                                                           \
    }

ACCESSORS(fmi2GetReal, fmi2SetReal, fmi2Real, 'R')
ACCESSORS(fmi2GetInteger, fmi2SetInteger, fmi2Integer, 'I')
ACCESSORS(fmi2GetBoolean, fmi2SetBoolean, fmi2Boolean, 'B')

static fmi2Status save(Instance *m, const void *snapshot, fmi2FMUstate *state)
{
    if (!*state && !(*state = m->functions.allocateMemory(1, sizeof(Snapshot))))
        return tell(m, fmi2Error, "There is no memory for the state.");
    memcpy(*state, snapshot, sizeof(Snapshot));
    return fmi2OK;
}

fmi2Status fmi2GetFMUstate(fmi2Component c, fmi2FMUstate *state)
{
    return save((Instance *)c, &((Instance *)c)->now, state);
}

fmi2Status fmi2SetFMUstate(fmi2Component c, fmi2FMUstate state)
{
    if (!state) return tell(c, fmi2Error, "The state is missing.");
    ((Instance *)c)->now = *(const Snapshot *)state;
    ((Instance *)c)->is_ahead_current = 0;
    return fmi2OK;
}

fmi2Status fmi2FreeFMUstate(fmi2Component c, fmi2FMUstate *state)
{
    if (state && *state) ((Instance *)c)->functions.freeMemory(*state), *state = NULL;
    return fmi2OK;
}

fmi2Status fmi2SerializedFMUstateSize(fmi2Component c, fmi2FMUstate state, size_t *size)
{
    (void)c, (void)state;
    *size = sizeof(Snapshot);
    return fmi2OK;
}

fmi2Status fmi2SerializeFMUstate(fmi2Component c, fmi2FMUstate state, fmi2Byte bytes[], size_t size)
{
    if (!state || size < sizeof(Snapshot)) return tell(c, fmi2Error, "The state does not fit.");
    memcpy(bytes, state, sizeof(Snapshot));
    return fmi2OK;
}

fmi2Status fmi2DeSerializeFMUstate(fmi2Component c, const fmi2Byte bytes[], size_t size,
                                   fmi2FMUstate *state)
{
    if (size != sizeof(Snapshot) || memcmp(bytes, GUID, sizeof GUID))
        return tell(c, fmi2Error, "This is not a state of this FMU.");
    *state = NULL;
    return save((Instance *)c, bytes, state);
}

/* The standard asks for the rest, though a policy has nothing to do in them. */
const char *fmi2GetTypesPlatform(void) { return fmi2TypesPlatform; }
const char *fmi2GetVersion(void) { return fmi2Version; }

#define NOTHING(name) fmi2Status name(fmi2Component c) { return c ? fmi2OK : fmi2Error; }
NOTHING(fmi2EnterInitializationMode)
NOTHING(fmi2ExitInitializationMode)
NOTHING(fmi2Terminate)

fmi2Status fmi2SetDebugLogging(fmi2Component c, fmi2Boolean logs, size_t n, const fmi2String of[])
{
    (void)c, (void)logs, (void)n, (void)of;
    return fmi2OK;
}

#define NO_STATUS(name, Type)                                                                    \
    fmi2Status name(fmi2Component c, const fmi2StatusKind kind, Type *value)                     \
    {                                                                                            \
        return (void)c, (void)kind, (void)value, fmi2Discard;                                    \
    }
NO_STATUS(fmi2GetStatus, fmi2Status)
NO_STATUS(fmi2GetRealStatus, fmi2Real)
NO_STATUS(fmi2GetIntegerStatus, fmi2Integer)
NO_STATUS(fmi2GetBooleanStatus, fmi2Boolean)
NO_STATUS(fmi2GetStringStatus, fmi2String)

#define LACKS(name, what, unused, ...)                                                           \
    fmi2Status name(fmi2Component c, const fmi2ValueReference at[], size_t n, __VA_ARGS__)       \
    {                                                                                            \
        (void)at, unused;                                                                        \
        return n ? tell(c, fmi2Error, "This FMU has no " what ".") : fmi2OK;                     \
    }
LACKS(fmi2GetString, "strings", (void)x, fmi2String x[])
LACKS(fmi2SetString, "strings", (void)x, const fmi2String x[])
LACKS(fmi2SetRealInputDerivatives, "derivatives", (void)order; (void)x,
      const fmi2Integer order[], const fmi2Real x[])
LACKS(fmi2GetRealOutputDerivatives, "derivatives", (void)order; (void)x,
      const fmi2Integer order[], fmi2Real x[])
LACKS(fmi2GetDirectionalDerivative, "derivatives", (void)by; (void)m; (void)dx; (void)dy,
      const fmi2ValueReference by[], size_t m, const fmi2Real dx[], fmi2Real dy[])

fmi2Status fmi2CancelStep(fmi2Component c) { return tell(c, fmi2Error, "No step is pending."); }
