"""Train and apply shape classifiers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas
import xarray

from formlets.alignment.population import Population, open_population, warn_of_unused
from formlets.classification import classifier as classifiers
from formlets.classification.summary import PredictionSummary
from formlets.core import kinds
from formlets.core.attributes import encode_attributes
from formlets.core.dataset import read_columns, read_label_values
from formlets.core.docstrings import document_options
from formlets.core.errors import OptionError
from formlets.core.groupby import combine_labels
from formlets.core.labels import as_text
from formlets.core.option_types import as_labels, split_options
from formlets.core.options import (
    ClassifierOptions,
    ClassifyOptions,
    ComputeOptions,
    MatchOptions,
    ModelOptions,
    ReadOptions,
)
from formlets.core.paths import Location
from formlets.core.summary import Summary
from formlets.io.figure_output import check_figure_output, write_result_figure
from formlets.io.result_tables import ResultBlock, ResultCounter, check_table_output, collect_or_write_rows
from formlets.io.stored_results import ResultOutput, load_result
from formlets.statistics.linear_model.study_design import IMAGE, SHAPE, infer_image_units


class ClassifierTrainer:
    """Trains classifiers with the options that `classify` and `ShapeClassifier` share."""

    def __init__(
        self,
        size: bool,
        balanced: bool,
        landmarks: bool,
        reflect: bool,
        orientation: str,
        keep_cut: bool,
        seed: int,
    ) -> None:
        self.options = ClassifierOptions(size, balanced)
        self.matching = ModelOptions(landmarks, reflect=reflect, orientation=orientation, keep_cut=keep_cut)
        self.seed = ClassifyOptions(seed=seed).seed

    def build_header(self, fingerprint: str, **settings: Any) -> dict[str, Any]:
        """Return the store attributes that identify the classifier, including any extra `settings`."""
        settings |= {"landmarks": self.matching.landmarks, "seed": self.seed}
        return classifiers.build_classifier_header(fingerprint, self.matching, self.options, **settings)

    def train(
        self,
        population: Population,
        table: xarray.Dataset,
        classes: np.ndarray,
        units: np.ndarray | None,
        *,
        validate: bool,
    ) -> xarray.Dataset:
        """Train a classifier on `table`, which was read from `population`, and return its dataset."""
        return classifiers.train_classifier(
            population.executor,
            table,
            classes,
            units,
            self.matching,
            self.options,
            has_explicit_roles=population.source.has_explicit_roles,
            seed=self.seed,
            validate=validate,
        )


@document_options
def classify(
    data: Any,
    store: Location | None = None,
    *,
    by: str | Sequence[str],
    unit: str | None = None,
    size: bool = False,
    balanced: bool = False,
    landmarks: bool = False,
    reflect: bool = False,
    orientation: str = MatchOptions.orientation,
    keep_cut: bool = False,
    seed: int = ClassifyOptions.seed,
    figure: Location | None = None,
    overwrite: bool = False,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> xarray.Dataset:
    """Train a classifier, and estimate its accuracy by cross-validation.

    No `unit` is in both a training and a test set. `figure` gets the `formlets.figures.classifier_figure`.

    Parameters
    ----------
    {data}
    store : path or URL, optional
        A Zarr store to save the classifier in.
    {ClassifyOptions, ClassifierOptions, DesignOptions, MatchOptions, OutputOptions, client, progress}
    {**ReadOptions, ComputeOptions}

    Returns
    -------
    xarray.Dataset
        The classifier, for `predict`, with its `accuracy`, `confusion` and the other variables listed in
        docs/classes.md.

    Examples
    --------
    >>> import formlets
    >>> cells = formlets.read(formlets.sample("cells"))[::5]
    >>> classifier = formlets.classify(cells, by="treatment")
    >>> bool(classifier["balanced_accuracy"] > 2 * classifier["chance"])
    True
    """
    labels = list(as_labels(by))
    if not labels:
        raise OptionError("`by` must name the label to predict.")
    split_options(options, ReadOptions, ComputeOptions, explicit=ClassifierOptions)
    trainer = ClassifierTrainer(size, balanced, landmarks, reflect, orientation, keep_cut, seed)
    destination = ResultOutput(store, overwrite)
    check_figure_output(figure)
    with open_population(data, trainer.matching, options, client, progress, store) as population:
        source = population.source
        source.check_output_path(figure)
        header = trainer.build_header(source.fingerprint, by=labels, unit=unit)
        destination.check_replaceable(header)
        table = population.read(result_kind=kinds.CLASSIFIER.name)
        classes = combine_labels([read_label_values(table, label) for label in labels])
        if unit:
            units: np.ndarray | None = read_label_values(table, unit)
        else:
            units = infer_image_units(read_columns(table), [as_text(classes)])
        header["unit"] = unit or (SHAPE if units is None else IMAGE)
        classifier = trainer.train(population, table, classes, units, validate=True)
    classifier.attrs |= encode_attributes(header | {"inputs": source.other_inputs} | source.unmatched)
    destination.save(classifier)
    write_result_figure(classifier, figure)
    return warn_of_unused(classifier)


@document_options
def predict(
    classifier: Any,
    data: Any,
    output: Location | None = None,
    *,
    client: Any = None,
    progress: bool = False,
    **options: Any,
) -> pandas.DataFrame | Summary:
    """Predict each shape's class, and flag outliers that resemble no class.

    Parameters
    ----------
    classifier : xarray.Dataset, ShapeClassifier or path
        The result or store of `classify`, or a fitted `ShapeClassifier`.
    {data, table_output, client, progress}
    {**ReadOptions, ComputeOptions}

    Returns
    -------
    pandas.DataFrame or dict
        Indexed by name: the `predicted` class, its `probability`, whether the shape is `unfamiliar`, its
        `novelty`, and each class's probability. With `output`, the table's summary.

    Examples
    --------
    >>> import formlets
    >>> cells = formlets.read(formlets.sample("cells"))
    >>> classifier = formlets.ShapeClassifier().fit(cells[::5], "line")
    >>> sorted(set(formlets.predict(classifier, cells[1::5])["predicted"]))
    ['dlm8', 'dunn']
    """
    check_table_output(output)
    dataset = load_result(classifier, kinds.CLASSIFIER, output)
    counter = ResultCounter()
    counts = {"unfamiliar": 0}
    matching = classifiers.get_matching_options(dataset)
    with open_population(data, matching, options, client, progress, output) as population:
        table = population.read()
        check_table_output(output, table.sizes["shape"])
        blocks = counter.count_results(classifiers.apply_classifier(population.executor, dataset, table))
        frame = collect_or_write_rows(_iter_predictions(blocks, dataset["class"].values, counts), output)
    fields = counter.summarise_results(kinds.PREDICTIONS, table)
    summary = PredictionSummary(**fields, unfamiliar=counts["unfamiliar"], **population.source.unmatched)
    return summary if frame is None else frame.set_index("name")


def _iter_predictions(
    blocks: Iterable[ResultBlock], class_names: np.ndarray, counts: dict[str, int]
) -> Iterator[ResultBlock]:
    for rows, values in blocks:
        probabilities = values["probabilities"]
        is_unfamiliar = values["novelty"] > 1
        counts["unfamiliar"] += int(is_unfamiliar.sum())
        predicted = class_names[probabilities.argmax(axis=1)]
        columns = {
            "predicted": np.ma.array(predicted, mask=np.isnan(values["novelty"])),
            "probability": probabilities.max(axis=1),
            "unfamiliar": is_unfamiliar,
            "novelty": values["novelty"],
        }
        column_names = (f"probability_{name}" for name in as_text(class_names))
        yield rows, columns | dict(zip(column_names, probabilities.T, strict=True))
