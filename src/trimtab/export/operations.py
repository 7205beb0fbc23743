"""The elementwise operations that exports can hold, under the names of JAX's primitives."""

ELEMENTWISE = {
    "add": ("Add", "{0} + {1}"),
    "sub": ("Sub", "{0} - {1}"),
    "mul": ("Mul", "{0} * {1}"),
    "div": ("Div", "{0} / {1}"),
    "neg": ("Neg", "-{0}"),
    "max": ("Max", "max_{type}({0}, {1})"),
    "min": ("Min", "min_{type}({0}, {1})"),
    "eq": ("Equal", "{0} == {1}"),
    "ne": ("", "{0} != {1}"),
    "lt": ("Less", "{0} < {1}"),
    "le": ("LessOrEqual", "{0} <= {1}"),
    "gt": ("Greater", "{0} > {1}"),
    "ge": ("GreaterOrEqual", "{0} >= {1}"),
    "and": ("And", "{0} && {1}"),
    "or": ("Or", "{0} || {1}"),
    "xor": ("Xor", "{0} != {1}"),
    "not": ("Not", "!{0}"),
    "select_n": ("", "{0} ? {2} : {1}"),
    "sign": ("Sign", "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}"),
    "abs": ("Abs", "fabs{f}({0})"),
    "round": ("Round", "rint{f}({0})"),
    "pow": ("Pow", "pow{f}({0}, {1})"),
    "expm1": ("", "expm1{f}({0})"),
    "cast": ("", "({type}){0}"),
    "copy": ("Identity", "{0}"),
    "lookup": ("", "{table}[{0}]"),
} | {
    name: (name.capitalize(), name + "{f}({0})")
    for name in ("sqrt", "exp", "log", "tanh", "sin", "cos", "floor", "ceil")
}
"""For each, the ONNX operator (empty where it takes more than its name) and the C expression."""

REDUCTIONS = {
    "reduce_sum": ("ReduceSum", "add"),
    "reduce_max": ("ReduceMax", "max"),
    "reduce_min": ("ReduceMin", "min"),
    "cumsum": ("CumSum", "add"),
    "argmax": ("ArgMax", ""),
}
"""For each, the ONNX operator and the elementwise operation that takes in one more number."""
