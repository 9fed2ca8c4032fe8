"""The formula of a corpus metric.

A formula is text, not a Python function, so that a stored run can be reported, compared and
verified without importing the user's code.
"""

import ast
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from evals_core.corpus import classification, overlap
from evals_core.errors import InvalidSuiteError
from evals_core.text import format_repr

Statistics = Mapping[str, float]
"""Numbers by name, for one case or summed over cases. An absent statistic is 0."""

_Evaluator = Callable[[Statistics], float]
_MAX_FORMULA_CHARS = 500
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
}
_FUNCTIONS_BY_SIGNATURE: dict[tuple[str, int], Callable[..., float]] = {
    ("abs", 1): abs,
    ("exp", 1): math.exp,
    ("log", 1): math.log,
    ("max", 2): max,
    ("min", 2): min,
    ("sqrt", 1): math.sqrt,
}


class Formula(NamedTuple):
    """A function of summed statistics.

    Attributes:
        function: Computes the value from the result of `reduce_statistics`.
        reduce_statistics: A linear map to the fewest sums that `function` needs.
        statistic_names: The statistics that an arithmetic formula names.
    """

    function: _Evaluator
    reduce_statistics: Callable[[Statistics], Statistics] = dict
    statistic_names: frozenset[str] = frozenset()

    def evaluate(self, reduced_statistics: Statistics) -> float | None:
        """Return the value, or None where it is undefined, as for a division by zero."""
        try:
            value = self.function(defaultdict(float, reduced_statistics))
        except ArithmeticError, ValueError:
            return None
        return value if math.isfinite(value) else None


_BUILTIN_FORMULAS = {
    "accuracy()": Formula(classification.compute_accuracy, classification.sum_class_counts),
    "macro_f1()": Formula(classification.compute_macro_f1, classification.sum_class_counts),
    "bleu()": Formula(overlap.compute_bleu),
    "chrf()": Formula(overlap.compute_chrf),
}


@lru_cache(256)
def parse_formula(text: str) -> Formula:
    """Return the built-in formula `text`, or parse it as arithmetic on the names of statistics.

    Raises:
        InvalidSuiteError: `text` is neither.
    """
    if formula := _BUILTIN_FORMULAS.get(text):
        return formula
    if len(text) > _MAX_FORMULA_CHARS:
        message = f"is longer than the limit of {_MAX_FORMULA_CHARS} characters."
        raise InvalidSuiteError(message, path="formula")
    names: set[str] = set()
    try:
        function = _compile_node(ast.parse(text.strip(), mode="eval").body, names)
    except SyntaxError:
        functions = ", ".join(name for name, _ in _FUNCTIONS_BY_SIGNATURE)
        raise InvalidSuiteError(
            f"{format_repr(text)} is not a formula. Use numbers, the names of statistics, "
            f"+ - * / ** and {functions}; or only one of {', '.join(_BUILTIN_FORMULAS)}.",
            path="formula",
        ) from None

    def select_statistics(statistics: Statistics) -> Statistics:
        return {name: value for name, value in statistics.items() if name in names}

    return Formula(function, select_statistics, frozenset(names))


def _compile_node(node: ast.expr, names: set[str]) -> _Evaluator:
    """Return the evaluator of `node`, and add the statistics that it reads to `names`."""
    function: Any = None
    match node:
        case ast.Constant(int(number) | float(number)):
            return lambda _: float(number)
        case ast.Name(name):
            names.add(name)
            return operator.itemgetter(name)
        case ast.BinOp(left, symbol, right):
            function, operands = _OPERATORS.get(type(symbol)), [left, right]
        case ast.UnaryOp(sign, operand):
            function, operands = _OPERATORS.get(type(sign)), [operand]
        case ast.Call(ast.Name(name), operands, []):
            function = _FUNCTIONS_BY_SIGNATURE.get((name, len(operands)))
    if function is None:
        raise SyntaxError
    evaluators = [_compile_node(operand, names) for operand in operands]
    return lambda statistics: function(*(evaluate(statistics) for evaluate in evaluators))
