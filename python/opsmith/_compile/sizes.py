"""Turns the symbolic sizes of `torch.export` into the text that the core reads."""

import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch

Size = Any
"""An integer, or a sympy expression."""


class UnsupportedError(Exception):
    """An operator, or this use of it, has no native form."""


def expression_of(number: Any) -> Any:
    """A symbolic number as a sympy expression, or as a Python number if it has no symbols."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    return plain(number.node.expr)


def plain(size: Any) -> Any:
    if isinstance(size, sympy.Integer):
        return int(size)
    if isinstance(size, sympy.Float):
        return float(size)
    return bool(size) if isinstance(size, sympy.logic.boolalg.BooleanAtom) else size


def is_symbolic(size: Any) -> bool:
    return isinstance(size, sympy.Basic) and bool(size.free_symbols)


def floor_divide(a: Size, b: Size) -> Size:
    return plain(sympy.Function("FloorDiv")(a, b)) if is_symbolic(a) or is_symbolic(b) else a // b


def least(a: Size, b: Size) -> Size:
    return plain(sympy.Min(a, b))


def greatest(a: Size, b: Size) -> Size:
    return plain(sympy.Max(a, b))


class SizeWriter:
    """A truth is written as 1 or 0."""

    def __init__(self, name_of: Callable[[sympy.Symbol], str]) -> None:
        self._name_of = name_of

    def __call__(self, size: Size) -> int | str:
        size = plain(size)
        return int(size) if isinstance(size, int) else self._text(size)

    def _text(self, size: Size) -> str:
        size = plain(size)
        if isinstance(size, int):
            return f"({int(size)})"
        if isinstance(size, sympy.Symbol):
            return self._name_of(size)
        kind = type(size).__name__
        if kind in ("FloorToInt", "CeilToInt", "TruncToInt", "floor", "ceiling"):
            return self._rounded(kind, size.args[0])
        if kind in ("Pow", "PowByNatural") and size.args[1] in range(1, 9):
            return self._text(size.args[0]) + f"*{self._text(size.args[0])}" * int(size.args[1] - 1)
        if kind not in _FORMS:
            raise UnsupportedError(f"the size {size}")
        parts = [self._text(part) for part in size.args]
        if len(parts) == 1:
            return _FORMS[kind].format(*parts)
        return functools.reduce(_FORMS[kind].format, parts)

    def _rounded(self, kind: str, real: Any) -> str:
        numerator, denominator = map(self._text, sympy.fraction(sympy.together(_exact(real))))
        if kind in ("CeilToInt", "ceiling"):
            return f"(0 - (0 - {numerator})//{denominator})"
        return f"({numerator}//{denominator})"


def without_floats(condition: Any) -> Any:
    """A comparison of floats that are made from sizes, as one of integers."""
    if not isinstance(condition, sympy.Rel) or "ToFloat" not in str(condition):
        return condition
    difference = sympy.together(_exact(condition.lhs) - _exact(condition.rhs))
    return condition.func(sympy.expand(sympy.fraction(difference)[0]), 0)


def _exact(real: Any) -> Any:
    """A float expression as a ratio of integers, if the floats would not have rounded."""
    kind = type(real).__name__
    if kind == "ToFloat":
        return real.args[0]
    if kind in ("IntTrueDiv", "FloatTrueDiv"):
        return _exact(real.args[0]) / _exact(real.args[1])
    if kind == "Float":
        ratio = sympy.Rational(float(real))
        if ratio.q > 1 << 16:
            raise UnsupportedError(f"a size times {real}")
        return ratio
    return real.func(*map(_exact, real.args)) if kind in ("Add", "Mul") else real


_DIFFER = "min(max({0} - {1}, {1} - {0}), 1)"
_FORMS = {
    "Add": "({} + {})",
    "Mul": "({}*{})",
    "Max": "max({}, {})",
    "Min": "min({}, {})",
    "Identity": "{}",
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "({}//{})"),
    **dict.fromkeys(("Mod", "PythonMod"), "({0} - {0}//{1}*{1})"),
    "Unequality": _DIFFER,
    "Equality": f"(1 - {_DIFFER})",
    "StrictLessThan": "max(min({1} - {0}, 1), 0)",
    "StrictGreaterThan": "max(min({0} - {1}, 1), 0)",
    "LessThan": "max(min({1} - {0} + 1, 1), 0)",
    "GreaterThan": "max(min({0} - {1} + 1, 1), 0)",
    "And": "min({}, {})",
    "Or": "max({}, {})",
    "Not": "(1 - {})",
}
