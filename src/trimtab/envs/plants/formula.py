"""Evaluates a formula from a setting. It can do arithmetic on named numbers, and nothing else."""

import ast
import math
import re
from collections.abc import Collection, Mapping

from trimtab.core.errors import UsageError, did_you_mean, require_extra
from trimtab.spaces.signals import number_in


def _power(base: float, exponent: float) -> float:
    try:
        return math.pow(base, exponent)
    except OverflowError:
        return -math.inf if base < 0 and exponent % 2 else math.inf


def _exp(exponent: float) -> float:
    return math.inf if exponent > 709 else math.exp(exponent)


FUNCTIONS = {"abs": abs, "min": min, "max": max, "exp": _exp}
FUNCTIONS |= {name: getattr(math, name) for name in ("sqrt", "log", "sin", "cos", "tanh")}


class Formula(ast.NodeVisitor):
    """An arithmetic expression over a plant's variables. A result that overflows is infinite."""

    def __init__(self, setting: str, text: str, known: Collection[str]) -> None:
        """Parse `text`. A `known` name may be any text: `tank.T`, `y[0]`, `der(h)` or `lambda`."""
        simpleeval = require_extra("simpleeval", "plants", setting)
        operators = simpleeval.DEFAULT_OPERATORS | {ast.Pow: _power}
        self._evaluator = simpleeval.SimpleEval(operators, FUNCTIONS)
        self._setting, self._text, self._known = setting, text, known
        self._aliases: dict[str, str] = {}
        plain, squeezed = text.strip(), text.replace(" ", "")
        present = [n for n in known if n.replace(" ", "") in squeezed and number_in(n) is None]
        for name in sorted(present, key=len, reverse=True):
            alias = f"_name{len(self._aliases)}_"
            plain, count = re.subn(_pattern(name), alias, plain)
            self._aliases |= {alias: name} if count else {}
        self.names = list(self._aliases.values())
        try:
            self._tree = ast.parse(plain.replace("^", "**").replace("−", "-"), mode="eval").body
            self.visit(self._tree)
        except UsageError:
            raise
        except (SyntaxError, ValueError, RecursionError):
            example = "-(y - target)^2 or y > 3"
            raise UsageError(f"{setting} should read like {example}, got {text!r}.") from None

    def visit(self, node: ast.AST) -> None:
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
            if (text := ast.unparse(node)) not in self._aliases and text not in FUNCTIONS:
                hint = did_you_mean(text, self._known)
                raise UsageError(
                    f"{self._setting} uses {text}, which the plant does not have.{hint}"
                )
        elif isinstance(node, ast.expr) and type(node) not in self._evaluator.nodes:
            raise SyntaxError
        self.generic_visit(node)

    def __call__(self, values: Mapping[str, float]) -> float:
        self._evaluator.names = {alias: values[name] for alias, name in self._aliases.items()}
        try:
            return float(self._evaluator.eval(self._text, self._tree))
        except (ArithmeticError, TypeError, ValueError) as error:
            given = ", ".join(f"{name} = {values[name]:g}" for name in self.names)
            raise ArithmeticError(f"{self._setting} has no value at {given}: {error}") from None

    def holds(self, values: Mapping[str, float]) -> bool:
        if (value := self(values)) not in (0, 1):
            raise UsageError(f"{self._setting} should be a condition such as y > 3, got {value:g}")
        return bool(value)


def _pattern(name: str) -> str:
    """Return a regex for the whole name, with any spaces in its brackets, but not for a call."""
    inside = re.sub(r"(\\[\[(]|,)(\\ )*", r"\1 *", re.escape(name))
    inside = re.sub(r"\\[\])]", r" *\g<0>", inside)
    return rf"(?<![\w.]){inside}(?![\w.]| *[\[(])"
