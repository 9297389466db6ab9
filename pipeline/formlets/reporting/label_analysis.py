"""For each label of a model, test for a shape effect, compare the groups and map the differences."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import xarray

from formlets.core.dataset import find_label_variables, read_label_values
from formlets.core.errors import FormletsError
from formlets.core.labels import as_text, is_missing
from formlets.core.options import CompareOptions
from formlets.io.reading.selection import IMAGE_LABELS
from formlets.statistics.comparison import compare_shapes, run_anova
from formlets.statistics.difference_maps import MAX_CONTRASTS, map_differences
from formlets.statistics.linear_model.model_spec import LOG_SIZE, SIZE, LinearModelSpec, is_covariate
from formlets.statistics.linear_model.permutation_tests import Permutations

_MAX_LABELS = 8
_MAX_GROUPS = 100
_MAX_MAPPED_GROUPS = 12
_CONTROL_NAMES = (
    *("control", "ctrl", "untreated", "vehicle", "dmso", "mock"),
    *("wt", "wildtype", "wild type", "wild-type"),
)


@dataclass(frozen=True)
class LabelResult:
    """The results for one label. `notes` explain any missing result."""

    label: str
    comparison: xarray.Dataset
    differences: xarray.Dataset | None
    classifier: xarray.Dataset | None
    notes: list[str]

    @property
    def has_groups(self) -> bool:
        return "group" in self.comparison.dims

    @property
    def cross_validation(self) -> xarray.Dataset:
        """The dataset that holds the cross-validation metrics, if there are any."""
        return self.comparison if self.classifier is None else self.classifier


@dataclass(frozen=True)
class AnovaResult:
    """The ANOVA of `labels`, and the ANOVA adjusted for size if sizes are comparable."""

    labels: Sequence[str]
    anova: xarray.Dataset
    at_equal_size: xarray.Dataset | None


@dataclass(frozen=True)
class Overview:
    """The results for one model.

    Attributes
    ----------
    model : xarray.Dataset
    results : list of LabelResult
    tests : list of AnovaResult
        One joint test of all labels, or one test per label. Without labels, one test of size.
    skipped_labels : dict
        The reason for each label that was not tested.
    table : xarray.Dataset, optional
        All shapes that were read, with their outlines.
    measurements : dict of ndarray
        The basic measures of the model's shapes, if they are known.
    """

    model: xarray.Dataset
    results: list[LabelResult]
    tests: list[AnovaResult]
    skipped_labels: dict[str, str]
    table: xarray.Dataset | None = None
    measurements: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True)
class LabelAnalyser:
    """Computes tests and maps in memory. A subclass may cache maps and classifiers in stores."""

    model: xarray.Dataset
    permutations: Permutations
    unit: str | None = None
    within: str | None = None
    reference: str | None = None

    def compute_map(self, spec: LinearModelSpec, reference: str | None) -> xarray.Dataset:
        return map_differences(self.model, spec, reference, self.permutations)

    def fit_classifier(self, label: str) -> xarray.Dataset | None:
        """Return a trained classifier, or None to let `compare_shapes` cross-validate one."""
        return None

    def analyse_labels(self, labels: Sequence[str]) -> Overview:
        """Test `labels` jointly. If it is empty, test each suitable label of the model separately."""
        if not labels:
            return self._analyse_each_label()
        # Run the joint ANOVA first, so that an untestable design fails before the slow per-label work.
        joint = run_anova(self.model, self._make_spec(labels), self.permutations) if len(labels) > 1 else None
        results = [self._analyse_label(label, labels) for label in labels]
        tests = [self._add_size_adjusted_anova(labels, joint or results[0].comparison)]
        used = {name.casefold() for name in (*labels, self.unit, self.within) if name}
        others = (label for label in find_label_variables(self.model) if label.casefold() not in used)
        return Overview(self.model, results, tests, dict.fromkeys(others, "it was not asked for."))

    def _analyse_each_label(self) -> Overview:
        results: list[LabelResult] = []
        skipped_labels = {}
        # Labels that only identify an image come last.
        for label in sorted(find_label_variables(self.model), key=IMAGE_LABELS.__contains__):
            if label in (self.unit, self.within):
                continue
            reason = _get_skip_reason(read_label_values(self.model, label))
            if not reason and len(results) == _MAX_LABELS:
                reason = f"only the first {_MAX_LABELS} labels are tested unless they are asked for."
            if reason:
                skipped_labels[label] = reason
                continue
            try:
                results.append(self._analyse_label(label, [label]))
            except FormletsError as error:
                skipped_labels[label] = error.message
        tests = [self._add_size_adjusted_anova([result.label], result.comparison) for result in results]
        if not tests:
            try:
                anova = run_anova(self.model, self._make_spec((), f"log({SIZE})"), self.permutations)
                tests.append(AnovaResult((), anova, None))
            except FormletsError as error:
                skipped_labels[SIZE] = error.message
        return Overview(self.model, results, tests, skipped_labels)

    def _make_spec(self, by: Sequence[str], formula: str | None = None) -> LinearModelSpec:
        return LinearModelSpec(formula, tuple(by), self.within, self.unit, at_equal_size=False)

    def _add_size_adjusted_anova(self, labels: Sequence[str], anova: xarray.Dataset) -> AnovaResult:
        spec = replace(self._make_spec(labels), at_equal_size=True)
        adjusted = run_anova(self.model, spec, self.permutations)
        return AnovaResult(labels, anova, adjusted if LOG_SIZE in adjusted["term"].values else None)

    def _analyse_label(self, label: str, labels: Sequence[str]) -> LabelResult:
        """Compare, map and classify the groups of `label`, adjusting the tests for the other `labels`."""
        notes = []
        values = self._get_present_values(label)
        has_groups = not is_covariate(values)
        classifier = None
        try:
            classifier = self.fit_classifier(label) if has_groups else None
        except FormletsError as error:
            notes.append(f"No classifier was trained: {error.message}")
        spec = self._make_spec([label], self._build_additive_formula(labels) if len(labels) > 1 else None)
        # With a formula, `by` accepts only factors. For a covariate, other labels' groups are dropped below.
        compared = spec if has_groups or not spec.formula else replace(spec, by=())
        classify = has_groups and classifier is None
        comparison = compare_shapes(self.model, compared, CompareOptions(), self.permutations, classify)
        if not has_groups:
            comparison = comparison.drop_dims(["group", "pair", "variate"], errors="ignore")

        differences = None
        if has_groups and comparison.sizes["group"] > _MAX_MAPPED_GROUPS:
            notes.append(
                f"With more than {_MAX_MAPPED_GROUPS} groups no map is drawn. `formlets model map` draws "
                f"up to {MAX_CONTRASTS}."
            )
        else:
            try:
                differences = self.compute_map(spec, self._choose_reference(values) if has_groups else None)
            except FormletsError as error:
                notes.append(f"No map is drawn: {error.message}")
        return LabelResult(label, comparison, differences, classifier, notes)

    def _get_present_values(self, label: str) -> np.ndarray:
        values = read_label_values(self.model, label)
        return values[~is_missing(values)]

    def _build_additive_formula(self, labels: Sequence[str]) -> str:
        """Build the formula with one main effect per label."""
        terms = []
        for label in labels:
            # In a formula, size means centroid size, so a label of that name is capitalised.
            quoted = f"`{label.capitalize() if label == SIZE else label}`"
            terms.append(quoted if is_covariate(self._get_present_values(label)) else f"C({quoted})")
        return " + ".join(terms)

    def _choose_reference(self, values: np.ndarray) -> str | None:
        """Return `reference` if it is in `values`, else a group named in `_CONTROL_NAMES`, else None."""
        names = dict.fromkeys(as_text(values).tolist())
        if self.reference in names:
            return self.reference
        controls = (name for control in _CONTROL_NAMES for name in names if name.casefold() == control)
        return next(controls, None)


def _get_skip_reason(values: np.ndarray) -> str:
    present = values[~is_missing(values)]
    count = len(set(present.tolist()))
    if count < 2:
        return "all shapes have the same value."
    if is_covariate(present):
        return ""
    if 2 * count > len(present):
        return f"its {count:,} values hardly repeat."
    if count > _MAX_GROUPS:
        return f"it has {count:,} values, and over {_MAX_GROUPS} are tested only if asked for."
    return ""
