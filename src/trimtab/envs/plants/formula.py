"""Arithmetic on named numbers, as a setting gives it. It can run no other code."""

import ast
import math
from collections.abc import Collection, Mapping

from trimtab.core.errors import UsageError, did_you_mean, require_extra

FUNCTIONS = {"abs": abs, "min": min, "max": max}
FUNCTIONS |= {name: getattr(math, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")}


class Formula(ast.NodeTransformer):
    def __init__(self, setting: str, text: str, known: Collection[str]) -> None:
        """Known names may look like `tank.T`, `y[0]` or `der(h)`."""
        self._evaluator = require_extra("simpleeval", "plants", setting).SimpleEval(None, FUNCTIONS)
        self._setting, self._text = setting, text
        self._known = {name.replace(" ", ""): name for name in known}
        self.names: list[str] = []
        try:
            plain = text.strip().replace("^", "**").replace("−", "-")
            tree = ast.parse(plain, mode="eval").body
        except (SyntaxError, ValueError, RecursionError):
            raise UsageError(f"{setting} should read like -(y - target)^2, got {text!r}.") from None
        self._tree = self.visit(tree)

    def visit(self, node: ast.AST) -> ast.AST:
        text = ast.unparse(node).replace(" ", "")
        if text in self._known:
            self.names.append(self._known[text])
            return ast.Name(self._known[text])
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and text not in FUNCTIONS:
            hint = did_you_mean(text, self._known)
            raise UsageError(f"{self._setting} uses {text}, which the plant does not have.{hint}")
        return self.generic_visit(node)

    def __call__(self, values: Mapping[str, float]) -> float:
        self._evaluator.names = values
        try:
            return float(self._evaluator.eval(self._text, self._tree))
        except (ArithmeticError, TypeError, ValueError) as error:
            given = ", ".join(f"{name} = {values[name]:g}" for name in dict.fromkeys(self.names))
            raise ArithmeticError(f"{self._setting} has no value at {given}: {error}") from None
