"""The C functions that an exported policy is put together from. Only those in use are written."""

ROUTINES = {
    "add_row": """
static inline void add_row(const float *RESTRICT row, float x, float *RESTRICT y, int size)
{
    int j = 0;
    for (; j + 4 <= size; j += 4) { /* In fours, which compilers vectorize at -O2. */
        y[j] += x * row[j];
        y[j + 1] += x * row[j + 1];
        y[j + 2] += x * row[j + 2];
        y[j + 3] += x * row[j + 3];
    }
    for (; j < size; j++) y[j] += x * row[j];
}""",
    "sum_bits": """
static uint32_t sum_bits(const volatile float *table, long size)
{
    uint32_t sum = 0, bits;
    for (long i = 0; i < size; i++) {
        const float x = table[i];
        memcpy(&bits, &x, sizeof bits);
        sum += bits;
    }
    return sum;
}""",
    "dense": """
static void dense(const float *weight, const float *bias, const float *RESTRICT x, int inputs,
                  float *RESTRICT y, int outputs)
{
    for (int j = 0; j < outputs; j++) y[j] = 0.0f;
    for (int i = 0; i < inputs; i++) add_row(weight + (long)i * outputs, x[i], y, outputs);
    for (int j = 0; j < outputs; j++) y[j] += bias[j];
}""",
    "norm": """
static void norm(const float *gain, const float *shift, const float *x, int size, float *y,
                 float epsilon)
{
    float mean = 0.0f, variance = 0.0f;
    for (int i = 0; i < size; i++) mean += x[i];
    mean /= (float)size;
    for (int i = 0; i < size; i++) variance += (x[i] - mean) * (x[i] - mean);
    const float scale = 1.0f / sqrtf(variance / (float)size + epsilon);
    for (int i = 0; i < size; i++) y[i] = (x[i] - mean) * scale * gain[i] + shift[i];
}""",
    "offer": """
/* Finds the place of a cost in a rising list of at most K, or returns -1 if it has none. */
static int offer(float *costs, float (*rows)[WIDTH], int *length, float cost)
{
    if (*length == K && !(cost < costs[K - 1])) return -1;
    int place = *length < K ? (*length)++ : K - 1;
    for (; place > 0 && cost < costs[place - 1]; place--) {
        costs[place] = costs[place - 1];
        for (int i = 0; i < WIDTH; i++) rows[place][i] = rows[place - 1][i];
    }
    costs[place] = cost;
    return place;
}""",
    "nearest_listed": """
/* Each row becomes the embedding of one of the K nearest actions, and then its number. */
static void nearest_listed(const float *units, long count, const float *point, float (*rows)[WIDTH])
{
    float costs[K] = {0};
    int length = 0;
    for (long n = 0; n < count; n++, units += WIDTH - 1) {
        float cost = 0.0f;
        for (int i = 0; i < WIDTH - 1; i++) cost += (point[i] - units[i]) * (point[i] - units[i]);
        const int place = offer(costs, rows, &length, cost);
        if (place < 0) continue;
        for (int i = 0; i < WIDTH - 1; i++) rows[place][i] = units[i];
        rows[place][WIDTH - 1] = (float)n;
    }
}""",
    "nearest_on_grid": """
/* Keeps the K nearest points of the grid as it takes in one axis after another. */
static void nearest_on_grid(const float *counts, const float *point, float (*rows)[WIDTH])
{
    float costs[K] = {0}, old_costs[K], old_rows[K][WIDTH];
    int length = 1;
    for (int axis = 0; axis < WIDTH; axis++) {
        const float last = counts[axis] - 1.0f, middle = (point[axis] + 1.0f) * (last / 2.0f);
        const int old_length = length;
        for (int n = 0; n < K; n++) {
            old_costs[n] = costs[n];
            for (int i = 0; i < WIDTH; i++) old_rows[n][i] = rows[n][i];
        }
        length = 0;
        for (int old = 0; old < old_length; old++) {
            float before = 0.0f;
            for (int rank = 0; rank < K / (old + 1) && (float)rank <= last; rank++) {
                const float edge = ceilf(middle - (float)(rank + 1) / 2.0f);
                const float start = fminf(fmaxf(edge, 0.0f), last - (float)rank);
                const float index = start < before ? start : start + (float)rank;
                const float value = (2.0f * index - last) / fmaxf(last, 1.0f);
                const float cost = old_costs[old] + (value - point[axis]) * (value - point[axis]);
                const int place = offer(costs, rows, &length, cost);
                before = start;
                if (place < 0) continue;
                for (int i = 0; i < WIDTH; i++) rows[place][i] = old_rows[old][i];
                rows[place][axis] = value;
            }
        }
    }
}""",
} | {  # Unlike fmaxf and fminf, these need no call to libm, and pass on a NaN in `a`.
    f"{name}_{t}": f"static {t} {name}_{t}({t} a, {t} b) {{ return a {sign} b ? b : a; }}"
    for name, sign in (("max", "<"), ("min", ">"))
    for t in ("float", "double", "long", "int")
}
