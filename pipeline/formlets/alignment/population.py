"""Open a population of shapes for matching, with its anchors and its slider table."""

import contextlib
import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np
import xarray

from formlets.alignment.correspondence import ANCHORS
from formlets.alignment.procrustes import find_modelled_rings
from formlets.alignment.template import Template
from formlets.core.attributes import get_dict_attribute
from formlets.core.dataset import read_columns
from formlets.core.errors import FormletsError, format_count, format_list, warn_user
from formlets.core.labels import as_text
from formlets.core.options import ModelOptions, ReadOptions
from formlets.core.paths import Location, strip_suffix
from formlets.core.shapes import Shapes
from formlets.core.units import PixelSize
from formlets.engine.executor import Executor
from formlets.io.output_checks import check_output_against_paths
from formlets.io.population import as_population, read_population
from formlets.io.read import open_input
from formlets.io.reading.input import Input
from formlets.io.reading.staging import stream_input


@dataclass
class Population:
    """An open input and the model options to match it with, whose slider table is already loaded."""

    executor: Executor
    source: Input
    model_options: ModelOptions
    output: Location | None
    anchors: Input | None = None

    @property
    def fingerprint(self) -> str:
        if self.anchors is None:
            return self.source.fingerprint
        return hashlib.sha256((self.source.fingerprint + self.anchors.fingerprint).encode()).hexdigest()

    def open_landmarks(self, landmarks: Any) -> Input:
        """Open the landmarks that accompany the shapes. Raise if the output would overwrite them."""
        landmarks = Input(landmarks, ReadOptions(kind="landmarks", encoding=self.source.options.encoding))
        landmarks.check_output_path(self.output)
        return landmarks

    def join_landmarks(self, table: xarray.Dataset, landmarks: Input, option: str) -> np.ndarray:
        """Return the landmarks of each row of `table` as complex points, with NaN where there are none."""
        shapes = read_columns(table)
        return _join_landmarks(shapes, Shapes.concat(stream_input(self.executor, landmarks)), option)

    def read(self, template: Template | None = None, result_kind: str | None = None) -> xarray.Dataset:
        """Return the table of shapes, with any anchors. Their number must match `template`, if it is given.

        With `result_kind`, the label names avoid collisions with the variables of that kind of result.
        """
        table = read_population(self.executor, self.source, self.output)
        if result_kind:
            table = as_population(self.executor, table, keep_left_out=True, kind=result_kind)
        if self.anchors is None:
            return table
        anchors = self.join_landmarks(table, self.anchors, "anchors")
        if template and not (template.atlas and len(template.atlas.anchor_places) == anchors.shape[1]):
            raise FormletsError(
                f"The model was not fitted with {anchors.shape[1]} `anchors` on each outline."
            )
        if names := table["name"].values[~np.isfinite(anchors).all(axis=1)].tolist():
            warn_user(f"{format_count(len(names), 'shape')} had missing anchors: {format_list(names)}.")
        return table.assign({ANCHORS: (("shape", f"{ANCHORS}_1"), anchors)})


@contextlib.contextmanager
def open_population(
    data: Any,
    model_options: ModelOptions,
    options: dict[str, Any],
    client: Any,
    progress: bool,
    output: Location | None = None,
    keep_repeats: bool = False,
) -> Iterator[Population]:
    """Yield a `Population` built from the shared `options`, which may include `anchors`."""
    options = dict(options)
    anchors = options.pop("anchors", None)
    landmarks = model_options.landmarks
    with open_input(data, options, client, progress, output, landmarks, keep_repeats) as (executor, source):
        if (sliders := model_options.sliders) is not None:
            from formlets.alignment.landmark_tables import read_sliders

            if isinstance(sliders, str | os.PathLike):
                check_output_against_paths(output, [sliders])
            model_options = replace(model_options, sliders=read_sliders(sliders, source.options))
        population = Population(executor, source, model_options, output)
        if anchors is not None:
            population.anchors = population.open_landmarks(anchors)
        yield population


def warn_of_unused(result: xarray.Dataset) -> xarray.Dataset:
    """Warn of the shapes excluded from fitting a model or a classifier. Return `result`."""
    if count := get_dict_attribute(result, "left_out").get("unusable shapes"):
        names = format_list([*get_dict_attribute(result, "unusable")], count)
        warn_user(f"{format_count(count, 'shape')} could not be used: {names}.")
    return result


def warn_of_mirror_images(result: xarray.Dataset) -> xarray.Dataset:
    """Warn of the shapes that would clearly fit better mirrored, unless `result` is lazy. Return `result`."""
    if result["fits_mirrored"].chunks:
        return result
    if names := result["name"].values[result["fits_mirrored"].values].tolist():
        warn_user(
            f"{format_count(len(names), 'shape')} would clearly fit better mirrored: {format_list(names)}. "
            "If left and right do not matter, pass `reflect=True`."
        )
    return result


def _join_landmarks(shapes: Shapes, landmarks: Shapes, option: str) -> np.ndarray:
    """Return a row of complex points for each shape, in its units. The row is NaN if it has no landmarks.

    Landmarks are joined by shape name. The fallback is the unique shape whose id or file name equals their
    name, their id or their image's name.
    """
    rings = find_modelled_rings(landmarks, True)
    if (rings < 0).any():
        row = int(rings.argmin())
        raise FormletsError(f"Among `{option}`, {landmarks.names[row]!r} {landmarks.columns['message'][row]}")
    counts = landmarks.rings.counts[rings]
    if len(mismatched_rows := np.flatnonzero(counts != counts[0])):
        raise FormletsError(
            f"Each shape needs the same number of `{option}`, but {landmarks.names[0]!r} has {counts[0]} and "
            f"{landmarks.names[mismatched_rows[0]]!r} has {counts[mismatched_rows[0]]}."
        )
    rows = _find_rows(shapes, landmarks)
    if (rows < 0).all():
        raise FormletsError(
            f"No name among `{option}` ({format_list(landmarks.names, max_count=3)}) matches a shape name "
            f"({format_list(shapes.names, max_count=3)})."
        )
    z = np.full((len(shapes), counts[0]), complex(np.nan, np.nan))
    sizes, units = as_text(shapes.label("pixel_size")), shapes.columns["unit"]
    for landmark_row in np.flatnonzero(rows >= 0):
        row = rows[landmark_row]
        if np.isfinite(z[row]).any():
            raise FormletsError(f"`{option}` has two sets of landmarks for {shapes.names[row]!r}.")
        # Landmarks in pixels are scaled if the shape was calibrated on reading.
        size = None if landmarks.columns["unit"][landmark_row] else PixelSize.parse(sizes[row])
        axes = [size.width, 1j * size.height] if size and size.unit == units[row] else [1, 1j]
        z[row] = landmarks.rings[rings[landmark_row]] @ axes
    return z


def _get_stems(paths: np.ndarray) -> list[str]:
    return [strip_suffix(PurePath(path.replace("\\", "/")).name) for path in paths]


def _find_rows(shapes: Shapes, landmarks: Shapes) -> np.ndarray:
    by_name = {name: row for row, name in enumerate(shapes.names)}
    rows = np.array([by_name.get(name, -1) for name in landmarks.names])
    if (rows >= 0).all():
        return rows
    by_alias = defaultdict(set)
    for aliases in (shapes.names, shapes.columns["id"], _get_stems(shapes.columns["source"])):
        for row, alias in enumerate(aliases):
            by_alias[alias].add(row)
    by_alias.pop("", None)
    # The image name has priority, because ids are often only sequence numbers.
    keys = (
        _get_stems(as_text(landmarks.label("image"))),
        landmarks.names,
        _get_stems(landmarks.columns["name"]),
        landmarks.columns["id"],
    )
    for landmark_row in np.flatnonzero(rows < 0):
        matches = (by_alias.get(key[landmark_row], ()) for key in keys)
        rows[landmark_row] = next((min(candidates) for candidates in matches if len(candidates) == 1), -1)
    return rows
