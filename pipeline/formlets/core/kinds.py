"""One record for each kind of result, which is the value of a dataset's or a summary's `kind`.

A record refers to the functions of higher layers as `"module:name"`. They are imported on first use, so
every layer can import this module, and it does not load NumPy.
"""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

# A label is stored under another name if its own is among these, so existing stores depend on them.
_RUN_VARIABLES = frozenset({"overlap", "formlet_count"})
_MODEL_VARIABLES = frozenset(
    {
        *("center_x", "center_y", "zoom", "angle", "mirrored", "centroid_size"),
        *("reference", "aligned", "distance", "mean", "modes", "variance"),
        *("variance_ratio", "scores", "residual", "log_likelihood", "examples", "correlation", "features"),
        *("mode", "row", "column", "example", "feature", "coordinate", "other_coordinate", "anchor"),
        *("fits_mirrored", "sliding_origin", "unslid_size", "signature", "signature_feature"),
    }
)
_AVERAGED = (
    *("area", "perimeter", "solidity", "elongation"),
    *("error", "formlets_needed", "scale", "gain", "relative_gain", "error_history"),
)
_STATS_VARIABLES = frozenset(
    {
        *(*_AVERAGED, "count", "formlet_count", "reached", "shape_group"),
        *(f"{name}_{statistic}" for name in _AVERAGED for statistic in ("mean", "sem")),
        *(f"{name}_histogram" for name in ("location", "scale", "gain")),
        *("group", "sign", "level", "x", "y", "scale_bin", "gain_bin", "at_bound", "parameter"),
        *(f"distribution_{name}" for name in ("r_squared", "p", "at_floor")),
    }
)
_CLASSIFIER_VARIABLES = _MODEL_VARIABLES | {
    *("predicted", "probability", "class", "predicted_class", "count", "recall"),
    *("confusion", "accuracy", "balanced_accuracy", "chance", "log_loss", "calibration_error", "view"),
    *("view_weight", "view_accuracy", "feature_separation", "point_separation", "class_mean", "true_class"),
}
_GROUPS_VARIABLES = _MODEL_VARIABLES | {
    *("group", "count", "typical", "typical_points", "level", "frequency", "units"),
    *("p", "mode_p", "at_floor", "component", "merge", "merge_column", "linkage"),
    *("level_merge", "level_linkage", "newick", "level_newick"),
}
_Reference = Literal["summary", "figure", "report_sections", "builder", "code_export", "state_counts"]
KINDS: dict[str, ResultKind] = {}
"""Every record, by name."""


@dataclass(frozen=True)
class ResultKind:
    """The declaration of a kind of result. Creating one adds it to `KINDS`."""

    name: str
    title: str
    """The start of a summary's first line, before the number of shapes."""
    noun: str
    """The name in messages, with its article: "{path} holds an index"."""
    command: str
    """The command that makes it, without the leading `formlets`."""
    row_dimension: Literal["outline", "shape"] = "shape"
    variables: frozenset[str] = _MODEL_VARIABLES
    """The names that labels must not take, beside those that `schema` reserves in every table."""
    storage: Literal["blocks", "whole"] | None = None
    """How a store holds it: in checksummed blocks of rows with the input shapes, or whole without them."""
    has_codes: bool = False
    can_relabel: bool = True
    """Whether `formlets.label` can change its store."""
    summary: str = "formlets.core.dataset_summary:ResultSummary.from_dataset"
    """A function from the dataset to its `Summary`."""
    figure: str | None = None
    """A function from the dataset to the Matplotlib figure that `figure=` writes."""
    report_sections: str | None = None
    """A function from the dataset (for a model, its `Overview`) and the attachments to report sections."""
    builder: str | None = None
    """The `StoreBuilder` class that fills its store block by block."""
    code_export: str | None = None
    """The function that writes its table for `convert --codes`."""
    state_counts: str | None = None
    """A function from an unfinished store to its `done`, `failed` and `pending`, if the summary's differ."""

    def __post_init__(self) -> None:
        KINDS[self.name] = self

    def resolve(self, field: _Reference) -> Any:
        """Import and return the function that `field` refers to."""
        return pkgutil.resolve_name(getattr(self, field))


def get_kind(attributes: Mapping[str, Any]) -> ResultKind | None:
    """Return the record for a dataset's attributes or a summary, or None if it has no known `kind`."""
    name = attributes.get("kind")
    return KINDS.get(name) if isinstance(name, str) else None


SHAPES = ResultKind(
    "shapes",
    title="",
    noun="shapes",
    command="convert",
    row_dimension="outline",
    variables=frozenset(),
    storage="blocks",
    summary="formlets.core.dataset_summary:summarise_shapes",
    builder="formlets.io.store_builder:StoreBuilder",
)
RUN = ResultKind(
    "run",
    title="A run of",
    noun="a run",
    command="encode",
    row_dimension="outline",
    variables=_RUN_VARIABLES,
    storage="blocks",
    has_codes=True,
    summary="formlets.coding.summary:summarise_run",
    builder="formlets.coding.run_builder:RunBuilder",
    report_sections="formlets.reporting.page.run_sections:render_run_sections",
    code_export="formlets.coding.loading:export_codes",
)
SWEEP = ResultKind(
    "sweep",
    title="A sweep of",
    noun="a sweep",
    command="sweep",
    row_dimension="outline",
    variables=_RUN_VARIABLES | {"cell"},
    storage="blocks",
    has_codes=True,
    summary="formlets.coding.summary:summarise_sweep",
    builder="formlets.coding.sweep:SweepBuilder",
    state_counts="formlets.coding.sweep:count_states",
    report_sections="formlets.reporting.page.run_sections:render_sweep_sections",
)
STATS = ResultKind(
    "stats",
    title="Stats of",
    noun="stats",
    command="stats",
    variables=_STATS_VARIABLES,
    storage="whole",
    summary="formlets.statistics.summary:StatsSummary.from_dataset",
    report_sections="formlets.reporting.page.run_sections:render_statistics_sections",
)
CORRESPONDENCE = ResultKind(
    "correspondence", title="Correspondence of", noun="a correspondence", command="align"
)
ALIGNMENT = ResultKind("alignment", title="Alignment of", noun="an alignment", command="align")
MODEL = ResultKind(
    "model",
    title="Model of",
    noun="a model",
    command="model fit",
    storage="whole",
    summary="formlets.model.summary:ModelSummary.from_dataset",
    report_sections="formlets.reporting.page.model_sections:render_model_sections",
)
SCORES = ResultKind("scores", title="Scores of", noun="scores", command="model project")
TEXTURES = ResultKind(
    "textures",
    title="Textures of",
    noun="textures",
    command="model texture",
    variables=_MODEL_VARIABLES | {"texture", "inside", "band"},
    storage="whole",
)
MAP = ResultKind(
    "map",
    title="Map of",
    noun="a map",
    command="model map",
    storage="whole",
    can_relabel=False,
    figure="formlets.figures.difference_maps:map_figure",
)
MEASUREMENTS = ResultKind("measurements", title="Measurements of", noun="measurements", command="measure")
DISTANCES = ResultKind(
    "distances",
    title="Distances between",
    noun="distances",
    command="distances",
    variables=_MODEL_VARIABLES | {"other", "other_name"},
    storage="whole",
)
INDEX = ResultKind(
    "index", title="Index of", noun="an index", command="index", storage="whole", can_relabel=False
)
SEARCH = ResultKind("search", title="Search for", noun="a search", command="search")
CLASSIFIER = ResultKind(
    "classifier",
    title="Classifier trained on",
    noun="a classifier",
    command="classify",
    variables=_CLASSIFIER_VARIABLES,
    storage="whole",
    can_relabel=False,
    summary="formlets.classification.summary:ClassifierSummary.from_dataset",
    figure="formlets.figures.classification:classifier_figure",
)
PREDICTIONS = ResultKind("predictions", title="Predictions for", noun="predictions", command="predict")
GROUPS = ResultKind(
    "groups",
    title="Groups of",
    noun="groups",
    command="group",
    variables=_GROUPS_VARIABLES,
    figure="formlets.figures.classification:groups_figure",
)
