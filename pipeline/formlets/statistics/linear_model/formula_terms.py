"""Parse a formula with formulaic, and compute its factors from labels."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from formlets.core.errors import FormletsError, OptionError, format_list, ignore_warnings
from formlets.statistics.linear_model.design_matrix import Predictor

MAX_LENGTH = 1000
MAX_TERMS = 64
_MAX_CROSSINGS = 6
_FUNCTIONS = ("C", "I", "log", "log2", "log10", "exp", "sqrt", "abs", "scale", "center", "poly", "bs", "cr")
_NAME = re.compile(r"""("[^"]*"|'[^']*')|`([^`]+)`|(?<![\w.])([^\W\d][\w.]*+)(?!\s*(?:\(|=(?!=)))""")
"""Matches a quoted string, a name in backticks, or a name that is neither called nor a keyword argument."""
_SYNTAX = (
    *(ast.Expression, ast.Call, ast.keyword, ast.Name, ast.Load, ast.Constant),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop),
)


@dataclass(frozen=True)
class Factor:
    """A factor of a term: its source text `name`, its `labels`, and `code` with those as label0, label1..."""

    name: str
    labels: tuple[str, ...]
    code: str

    @classmethod
    def from_expression(cls, expression: str, is_bare: bool) -> Factor:
        if is_bare:
            return cls(expression, (expression,), "label0")
        labels: dict[str, str] = {}

        def replace_label(match: re.Match[str]) -> str:
            if match[1] or match[3] in ("True", "False"):
                return match[0]
            return labels.setdefault(match[2] or match[3], f"label{len(labels)}")

        code = re.sub(r"\bnp\.", "", _NAME.sub(replace_label, expression))
        try:
            nodes = list(ast.walk(ast.parse(code, mode="eval")))
        except SyntaxError:
            nodes = []
        names = {node.id for node in nodes if isinstance(node, ast.Name)} - {*labels.values()}
        has_allowed_syntax = all(isinstance(node, _SYNTAX) for node in nodes)
        if not (labels and nodes and names <= {*_FUNCTIONS} and has_allowed_syntax):
            raise OptionError(
                f"In `formula`, {expression} must be arithmetic on labels. Its functions are "
                f"{', '.join(_FUNCTIONS)}."
            )
        return cls(expression, tuple(labels), code)

    def build_predictor(self, columns: Mapping[str, np.ndarray], names: list[str]) -> Predictor:
        """Evaluate `code` for the shapes `names`. Numbers are a covariate unless written as C(label)."""
        source = columns[self.labels[0]]
        if self.code == "C(label0)" or (self.code == "label0" and source.dtype.kind not in "fiu"):
            return Predictor.from_factor(source, self.labels[0])
        import pandas
        from formulaic import model_matrix

        frame = pandas.DataFrame({f"label{index}": columns[label] for index, label in enumerate(self.labels)})
        frame = frame.astype(dict.fromkeys(frame.select_dtypes("integer"), float))
        try:
            with ignore_warnings(), np.errstate(all="ignore"):
                functions = {"sqrt": np.sqrt, "abs": np.abs}
                matrix = model_matrix(f"0 + {{{self.code}}}", frame, context=functions, na_action="ignore")
            values = np.asarray(matrix, float)
        except Exception as error:
            reason = str(error.__cause__ or error).partition("\n")[0]
            raise OptionError(f"In `formula`, {self.name} cannot be computed: {reason}") from None
        if any(kind.value == "categorical" for kind, _ in matrix.model_spec.encoder_state.values()):
            levels = [re.sub(r"^.*\[(.*)\]$", r"\1", column_name) for column_name in matrix.columns]
            return Predictor.from_factor(np.array(levels, object)[values.argmax(axis=1)], self.labels[0])
        if len(rows := np.flatnonzero(~np.isfinite(values).all(axis=1))):
            listed = format_list([repr(names[row]) for row in rows[:5]], len(rows))
            raise FormletsError(f"In `formula`, {self.name} is not a finite number for {listed}.")
        return Predictor.from_covariate(values, source, self.labels[0])


def parse_formula(formula: str) -> list[tuple[Factor, ...]]:
    """Return the factors of each term, with main effects first."""
    from formulaic import Formula
    from formulaic.errors import FormulaicError

    if not isinstance(formula, str):
        raise OptionError(f"`formula` must be text, not {formula!r}.")
    # Each crossing can double the term count, and the parser expands all terms before they can be counted.
    powers = re.findall(r"(?:\*\*|\^)\W*(\d{1,9})", formula)
    crossing_count = len(re.findall(r"\*+", formula))
    max_power = max(map(int, powers), default=0)
    if len(formula) > MAX_LENGTH or crossing_count > 2 * _MAX_CROSSINGS or max_power > _MAX_CROSSINGS:
        limits = f"{MAX_LENGTH:,} characters and {MAX_TERMS} terms"
        raise OptionError(f"`formula` is too large. It may have {limits}.")
    right = re.sub(r"^\s*(shapes?|coords|y)?\s*~", "", formula)
    try:
        terms = list(Formula(right)) if "~" not in right and "|" not in right else None
    except (FormulaicError, SyntaxError, RecursionError) as error:
        raise OptionError(f"`formula` cannot be read: {str(error).splitlines()[0]}") from None
    if not terms or str(terms[0]) != "1" or not 1 < len(terms) <= MAX_TERMS + 1:
        raise OptionError(
            f'`formula` must list from 1 to {MAX_TERMS} terms, as in "log(size) + species * site", '
            "and keep the intercept. For random effects, use `unit` or `within`."
        )
    return [
        tuple(Factor.from_expression(f.expr, f.eval_method.value == "lookup") for f in term.factors)
        for term in terms[1:]
    ]
