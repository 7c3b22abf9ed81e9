"""Parses and evaluates the conditions that every trial's config meets."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Callable
from typing import Any

import simpleeval

from tuner.errors import suggest
from tuner.spec.space.arithmetic import FUNCTIONS, OPERATORS

MAX_LENGTH = 2000
_KEYWORDS = {word: word for word in ("and", "or", "not", "in", "is", "if", "else", "True", "False", "None")}
_KEYWORDS |= {"true": "True", "false": "False", "null": "None"}
# Strings and numbers are matched too, so that nothing inside one is taken for a name.
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|\d[\w.]*|(?P<name>[^\W\d]\w*(?:\.\w+)*)(?P<call>\s*\()?""")
_ALLOWED_SYNTAX = (
    *(ast.Expression, ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Call, ast.Subscript),
    *(ast.Name, ast.Constant, ast.List, ast.Tuple, ast.Load, ast.boolop, ast.operator, ast.unaryop, ast.cmpop),
)
_INTEGER_SYNTAX = (
    *(ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Name, ast.Constant, ast.Load),
    *(ast.boolop, ast.unaryop, ast.cmpop, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod),
)
_EVALUATION_ERRORS = (ArithmeticError, TypeError, ValueError, LookupError, RecursionError, simpleeval.InvalidExpression)
_ALL_OPERATORS = simpleeval.DEFAULT_OPERATORS | OPERATORS


def _operator_call(operator: ast.AST, left: ast.expr, right: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(type(operator).__name__, ast.Load()), [left, right], [])


class _OperatorsToCalls(ast.NodeTransformer):
    """Rewrites `a + b` as `Add(a, b)`, so that compiled code uses the operators of constraints."""

    def __init__(self) -> None:
        self._variable_count = 0

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if type(node.op) not in OPERATORS:
            return node
        return _operator_call(node.op, node.left, node.right)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        """Rewrites `a < b < c` as `Lt(a, v := b) and Lt(v, c)`."""
        self.generic_visit(node)
        tests: list[ast.expr] = []
        left = node.left
        for operator, right in zip(node.ops, node.comparators, strict=True):
            self._variable_count += 1
            variable = f"v{self._variable_count}"
            tests.append(_operator_call(operator, left, ast.NamedExpr(ast.Name(variable, ast.Store()), right)))
            left = ast.Name(variable, ast.Load())
        if len(tests) == 1:
            return tests[0]
        return ast.BoolOp(ast.And(), tests)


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
        if not isinstance(text, str) or len(text) > MAX_LENGTH:
            expected = f"a condition of up to {MAX_LENGTH} characters, like `low < high`"
            raise ValueError(f"expected {expected}; got {text!r:.60}.")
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
        names = {f"_{index}": value_of(name) for index, name in enumerate(self.names)}
        evaluator = simpleeval.EvalWithCompoundTypes(operators=_ALL_OPERATORS, functions=dict(FUNCTIONS), names=names)
        try:
            result = evaluator.eval("", self._tree)
        except _EVALUATION_ERRORS as error:
            raise ValueError(str(error)) from None
        if not isinstance(result, bool):
            raise ValueError(f"it gives {result!r:.40}, not true or false")
        return result

    def _keeps_integers(self) -> bool:
        """Returns whether integers for all names give only integers of a modest size along the way."""
        for node in ast.walk(self._tree):
            if not isinstance(node, _INTEGER_SYNTAX):
                return False
            if isinstance(node, ast.Constant) and not isinstance(node.value, int):
                return False
        return True

    def compiled(self, *, for_integers: bool = False) -> Callable[..., bool]:
        """Returns a fast test for screening many configs, which takes a value for each of `names`.

        It is false only where `holds` is false or raises. Compiling is safe, since the tree holds nothing but the
        syntax in `_ALLOWED_SYNTAX`, numbered names and `FUNCTIONS`, and runs without Python's builtins.

        Args:
            for_integers: Whether every value will be an int. Python's own operators then often give the same result,
                and are several times as fast.
        """
        parameters = ", ".join(f"_{index}" for index in range(len(self.names)))
        function: Any = ast.parse(f"lambda {parameters}: None", mode="eval")
        try:
            function.body.body = self._tree
            if not (for_integers and self._keeps_integers()):
                function.body.body = _OperatorsToCalls().visit(copy.deepcopy(self._tree))
            code = compile(ast.fix_missing_locations(function), "<constraint>", "eval")
        except RecursionError:
            return lambda *values: True
        operators = {kind.__name__: operator for kind, operator in _ALL_OPERATORS.items()}
        condition = eval(code, {"__builtins__": {}, **FUNCTIONS, **operators})

        def test(*values: Any) -> bool:
            try:
                return condition(*values) is True
            except _EVALUATION_ERRORS:
                return False

        return test
