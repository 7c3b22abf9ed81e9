"""Parses and evaluates the conditions that every trial's config meets."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable
from typing import Any

import simpleeval

from tuner.errors import suggest
from tuner.spec.files.document import Document
from tuner.spec.space.arithmetic import FUNCTIONS, OPERATORS

_KEYWORDS = {word: word for word in ("and", "or", "not", "in", "is", "if", "else", "True", "False", "None")}
_KEYWORDS |= {"true": "True", "false": "False", "null": "None"}
# Strings and numbers are matched too, so that nothing inside one is taken for a name.
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|\d[\w.]*|(?P<name>[^\W\d]\w*(?:\.\w+)*)(?P<call>\s*\()?""")
_ALLOWED_SYNTAX = (
    *(ast.Expression, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Call, ast.Subscript),
    *(ast.Name, ast.Constant, ast.List, ast.Tuple, ast.Load, ast.boolop, ast.operator, ast.unaryop, ast.cmpop),
)
_EVALUATION_ERRORS = (ArithmeticError, TypeError, ValueError, LookupError, RecursionError, simpleeval.InvalidExpression)


class Constraint:
    """A condition on the values of a config.

    Args:
        text: The condition, with arithmetic, comparisons and the functions in `FUNCTIONS`.

    Attributes:
        names: The paths and keys that it mentions, in order, with repeats.

    Raises:
        ValueError: If the text is not such a condition.

    Example:
        >>> Constraint("model.width % heads == 0").holds({"model.width": 64, "heads": 8}.get)
        True
    """

    def __init__(self, text: Any) -> None:
        if not isinstance(text, str):
            raise ValueError(f"expected a condition, like `low < high`; got {text!r:.60}.")
        self.text = text
        self.names: list[str] = []
        # Paths such as layers.0.width or loss.lambda are not Python, so each becomes a numbered name first.
        source = _TOKEN.sub(self._translate_token, " ".join(text.splitlines()))
        try:
            tree = ast.parse(source.strip(), mode="eval")
        except (SyntaxError, RecursionError, MemoryError):
            raise ValueError(f"{text!r:.80} cannot be read. Write a condition like `width % heads == 0`.") from None
        if not all(isinstance(node, _ALLOWED_SYNTAX) for node in ast.walk(tree)):
            raise ValueError(f"{text!r:.80} holds more than arithmetic and comparisons. Simplify it.")
        self._tree = tree.body

    def _translate_token(self, match: re.Match[str]) -> str:
        name = match["name"]
        if name is None:
            return match[0]
        if name in _KEYWORDS:
            return _KEYWORDS[name] + (match["call"] or "")
        if match["call"]:
            if name not in FUNCTIONS:
                raise ValueError(f"a constraint cannot call {name!r}. {suggest(name, FUNCTIONS)}")
            return match[0]
        self.names.append(name)
        return f"_{len(self.names) - 1}"

    def holds(self, value_of: Callable[[str], Any]) -> bool:
        """Returns whether the condition is true, given a function from each of `names` to its value.

        Raises:
            ValueError: If it cannot be worked out, such as in a division by zero.
        """
        return self.evaluator()(map(value_of, self.names))

    def evaluator(self) -> Callable[[Iterable[Any]], bool]:
        """Returns `holds` as a function of a value for each of `names`, which is faster for many configs."""
        numbered_names = [f"_{index}" for index in range(len(self.names))]
        interpreter = simpleeval.EvalWithCompoundTypes(operators=OPERATORS, functions=dict(FUNCTIONS))

        def evaluate(values: Iterable[Any]) -> bool:
            interpreter.names = dict(zip(numbered_names, values, strict=True))
            try:
                result = interpreter.eval("", self._tree)
            except _EVALUATION_ERRORS as error:
                raise ValueError(str(error)) from None
            if not isinstance(result, bool):
                raise ValueError(f"it gives {result!r:.40}, not true or false")
            return result

        return evaluate


def parse_constraints(document: Document) -> dict[int, Constraint]:
    """Returns the constraints that can be parsed, by their index in the file."""
    written = document.data.get("constraints") or []
    if not isinstance(written, list):
        written = [written]
    constraints = {}
    for index, text in enumerate(written):
        try:
            constraints[index] = Constraint(text)
        except ValueError as error:
            document.fault(("constraints", index), str(error))
    return constraints
