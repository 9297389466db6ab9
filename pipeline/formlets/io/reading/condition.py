"""The option `where`: a condition on labels, flags and basic measures, in Python's syntax.

The expression is parsed, never executed. It supports only comparisons, arithmetic, `in`, `and`, `or`, `not`.
"""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from formlets.core.errors import FormletsError, OptionError, format_list
from formlets.core.labels import as_text, classify_literal, is_missing, make_missing_column, parse_numbers
from formlets.core.measures import BASIC_MEASURES, compute_measures
from formlets.core.schema import FLAGS, IDENTIFIERS
from formlets.core.shapes import Shapes

MAX_LENGTH = 10_000
MAX_DEPTH = 100
ROW_INDEX_LABEL = "\0row"
"""A temporary label for each shape's row index. The NUL character prevents collisions with user labels."""
_LEFT_OUT = "shapes that do not meet the condition"

_ARITHMETIC_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_ORDER_OPERATORS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_ALLOWED_NODES = (
    *(ast.Expression, ast.BoolOp, ast.And, ast.Or, ast.UnaryOp, ast.Not),
    *(ast.USub, ast.BinOp, *_ARITHMETIC_OPERATORS),
    *(ast.Compare, ast.Eq, ast.NotEq, ast.In, ast.NotIn, *_ORDER_OPERATORS),
    *(ast.Name, ast.Load, ast.Constant, ast.List, ast.Tuple, ast.Set),
)
_QUOTED = re.compile(r"""("[^"]*"|'[^']*')|`([^`]+)`""")
_EXAMPLE = """Write it like: dose > 0 and line == "dunn" and not cut"""
_BOOLEAN_STRINGS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False, "": False}


class Condition:
    """A parsed condition, evaluated on an input block by block."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise OptionError(f"`where` has {len(text):,} characters; the limit is {MAX_LENGTH:,}.")
        self._text = text
        self._quoted_names: dict[str, str] = {}
        try:
            self._tree = ast.parse(_QUOTED.sub(self._replace_quoted_name, text).strip(), mode="eval")
        except SyntaxError, ValueError, RecursionError, MemoryError:
            raise OptionError(f"`where` cannot parse {text!r}. {_EXAMPLE}") from None
        self._check_syntax(self._tree, 0)
        self._names: set[str] = set()
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Name):
                node.id = self._quoted_names.get(node.id, node.id)
                self._names.add(node.id)
        self._labels_seen: dict[str, None] = {}
        self._any_met = False

    def _replace_quoted_name(self, match: re.Match[str]) -> str:
        """Replace a name in backticks, which as in pandas need not be an identifier, with a generated one."""
        if match[1]:
            return match[1]
        identifier = f"_quoted_{len(self._quoted_names)}"
        self._quoted_names[identifier] = match[2]
        return f" {identifier} "

    def _check_syntax(self, node: ast.AST, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise OptionError(f"`where` is nested over {MAX_DEPTH} levels deep, which is the limit.")
        is_unsupported = isinstance(node, ast.Constant) and not isinstance(node.value, str | int | float)
        if is_unsupported or not isinstance(node, _ALLOWED_NODES):
            raise OptionError(f"`where` cannot parse {self._text!r}. {_EXAMPLE}")
        for child in ast.iter_child_nodes(node):
            self._check_syntax(child, depth + 1)

    @property
    def needs_points(self) -> bool:
        """Whether the condition may refer to a measure, which requires the outlines."""
        return any(name.casefold() in BASIC_MEASURES for name in self._names)

    def select(self, shapes: Shapes) -> Shapes:
        """Return the shapes that meet the condition, and the failed shapes that cannot be evaluated."""
        self._labels_seen |= {label: None for label in shapes.labels if label != ROW_INDEX_LABEL}
        evaluation = _BlockEvaluator(shapes)
        is_met = evaluation.evaluate_boolean(self._tree.body)
        self._any_met |= bool(is_met.any())
        selected = shapes[is_met | shapes.has_flag("unread") | (evaluation.has_measured & ~shapes.usable)]
        return selected.with_left_out({**shapes.left_out, _LEFT_OUT: len(shapes) - len(selected)})

    def finish(self) -> None:
        """Raise if a name is undefined or no shape met the condition. Call after the last block."""
        names = (*self._labels_seen, *IDENTIFIERS, *FLAGS, *BASIC_MEASURES, "true", "false")
        known = {name.casefold() for name in names}
        if unknown := [name for name in self._names if name.casefold() not in known]:
            labels = f"the labels are {format_list([*self._labels_seen], max_count=20)}"
            raise OptionError(
                f"`where` uses {min(unknown)!r}, which is not a label, flag or measure; "
                f"{labels if self._labels_seen else 'the shapes have no labels'}. Put text in quotes."
            )
        if not self._any_met:
            raise FormletsError(f"No shape meets the condition {self._text!r}.")


class _BlockEvaluator:
    """Evaluate expression nodes on one block. Each result is an array with one value per shape."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self.has_measured = False

    def evaluate_boolean(self, node: ast.expr) -> np.ndarray:
        values = self._evaluate_node(node)
        if values.dtype.kind == "b":
            return values
        words = [text.strip().lower() for text in as_text(values)]
        if invalid := next((word for word in words if word not in _BOOLEAN_STRINGS), None):
            raise OptionError(
                f"`where` needs {ast.unparse(node)!r} to be true or false, but it is {invalid!r}. Compare it."
            )
        return np.array([_BOOLEAN_STRINGS[word] for word in words], bool)

    def _evaluate_node(self, node: ast.expr) -> np.ndarray:
        match node:
            case ast.Constant(value=value):
                return np.full(len(self._shapes), value, object if isinstance(value, str) else None)
            case ast.Name(id=name):
                return self._resolve_column(name)
            case ast.BoolOp(op=op, values=values):
                reduce = np.all if isinstance(op, ast.And) else np.any
                return reduce([*map(self.evaluate_boolean, values)], axis=0)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return ~self.evaluate_boolean(operand)
            case ast.UnaryOp(operand=operand):
                return -self._evaluate_numeric(operand)
            case ast.BinOp(left=left, op=op, right=right):
                with np.errstate(all="ignore"):
                    return _ARITHMETIC_OPERATORS[type(op)](*map(self._evaluate_numeric, (left, right)))
            case ast.Compare(left=left, ops=ops, comparators=others):
                return np.all([*map(self._compare, [left, *others[:-1]], ops, others, strict=True)], axis=0)
        raise OptionError(f"`where` can use the list {ast.unparse(node)!r} only after 'in'.")

    def _compare(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> np.ndarray:
        if type(op) in _ORDER_OPERATORS:
            if any(isinstance(side, ast.Constant) and isinstance(side.value, str) for side in (left, right)):
                # ISO dates such as 2021-03-14 sort correctly as strings.
                first, second = (as_text(self._evaluate_node(side)) for side in (left, right))
                return _ORDER_OPERATORS[type(op)](first, second) & (first != "") & (second != "")
            return _ORDER_OPERATORS[type(op)](self._evaluate_numeric(left), self._evaluate_numeric(right))
        is_membership = isinstance(op, ast.In | ast.NotIn)
        if is_membership and not isinstance(right, ast.List | ast.Tuple | ast.Set):
            raise OptionError(f"`where` needs a list after 'in', such as (1, 3), not {ast.unparse(right)!r}.")
        values = self._evaluate_node(left)
        is_equal = np.zeros(len(values), bool)
        for choice in right.elts if is_membership else [right]:  # type: ignore[attr-defined]
            is_equal |= _are_equal(values, self._evaluate_node(choice))
        return is_equal if isinstance(op, ast.Eq | ast.In) else ~is_equal

    def _evaluate_numeric(self, node: ast.expr) -> np.ndarray:
        values = self._evaluate_node(node)
        numbers = parse_numbers(values)
        for text in set(as_text(values[np.isnan(numbers) & ~is_missing(values)])):
            if classify_literal(text) != "not available":
                raise OptionError(f"`where` needs {ast.unparse(node)!r} to be a number, but it is {text!r}.")
        return numbers

    def _resolve_column(self, name: str) -> np.ndarray:
        shapes = self._shapes
        folded = name.casefold()
        if name in IDENTIFIERS:
            return shapes.columns[name]
        if name in shapes.labels:
            return shapes.labels[name]
        if label := next((label for label in shapes.labels if label.casefold() == folded), None):
            return shapes.labels[label]
        if folded in IDENTIFIERS:
            return shapes.columns[folded]
        if folded in FLAGS:
            return shapes.has_flag(folded)
        if folded in BASIC_MEASURES:
            self.has_measured = True
            return compute_measures(shapes, [folded])[folded]
        if folded in ("true", "false"):
            return np.full(len(shapes), folded == "true")
        # Other files may have this label.
        return make_missing_column(len(shapes))


def _are_equal(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare two columns elementwise: as strings, and also numerically if either column is numeric."""
    kinds = {first.dtype.kind, second.dtype.kind}
    if kinds <= {"O", "T"}:
        return as_text(first) == as_text(second)
    pairs = zip(as_text(first), as_text(second), strict=True)
    is_same_word = [a.lower() == b.lower() != "" for a, b in pairs]
    return (parse_numbers(first) == parse_numbers(second)) | np.array(is_same_word, bool)
