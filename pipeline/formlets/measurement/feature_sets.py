"""The sets of features that `measure` gives, as named columns."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray

from formlets.alignment.atlas import Atlas, PoseConstraints
from formlets.alignment.atlas_learning import MAX_EXEMPLARS, choose_exemplars, learn_atlas
from formlets.alignment.correspondence import load_sample
from formlets.alignment.procrustes import get_main_arcs
from formlets.alignment.profile_sets import COARSE_SAMPLES, Curves
from formlets.core.dataset import from_dataset
from formlets.core.errors import FormletsError, OptionError
from formlets.core.measures import BASIC_MEASURES, Regions, compute_measures
from formlets.core.options import MeasureOptions
from formlets.core.shapes import Shapes
from formlets.engine.chunks import compute_in_slabs, map_shapes
from formlets.engine.executor import Executor
from formlets.io.result_tables import NO_OUTLINES
from formlets.kernels.features.fourier import compute_elliptic_descriptors, compute_fourier_terms
from formlets.kernels.geometry.rings import make_subsample_slice
from formlets.measurement.signatures import (
    SIGNATURE_COLUMNS,
    SIGNATURE_SECONDS,
    build_failure_messages,
    compute_signatures,
)

_SECONDS = {"basic": 1e-4, "fourier": 2e-4, "signature": SIGNATURE_SECONDS}

_SAMPLE = 2048
_MIN_EXEMPLARS = 128
_SHAPES_PER_EXEMPLAR = 16
_BATCH = 128


@dataclass(frozen=True)
class FeatureSets:
    """The selected feature sets. For Fourier descriptors, `atlas` determines each outline's orientation."""

    names: tuple[str, ...]
    harmonics: int = MeasureOptions.harmonics
    atlas: Atlas | None = None

    @classmethod
    def from_options(cls, features: str | Sequence[str], harmonics: int | None) -> FeatureSets:
        """Validate `features`, a list or a comma-separated string of names, and `harmonics`."""
        listed = features.split(",") if isinstance(features, str) else features
        names = [str(name).strip().lower() for name in listed] if isinstance(listed, Sequence) else []
        if not names or not {*names} <= _SECONDS.keys():
            raise OptionError(f"`features` must list some of {', '.join(_SECONDS)}, not {features!r}.")
        options = MeasureOptions(**MeasureOptions.collect(features, harmonics))
        if harmonics and "fourier" not in names:
            raise OptionError('`harmonics` needs `features="fourier"`.')
        return cls(tuple(dict.fromkeys(names)), options.harmonics)

    def fit_atlas(self, executor: Executor, table: xarray.Dataset) -> FeatureSets:
        """Return a copy with an atlas learned from `table`, if Fourier descriptors need one."""
        if "fourier" not in self.names:
            return self
        sample = table.isel(shape=make_subsample_slice(table.sizes["shape"], _SAMPLE))
        shapes = from_dataset(load_sample(executor, sample))
        shapes = shapes[Regions(shapes).rows]
        if not len(shapes):
            raise FormletsError(NO_OUTLINES)
        # Learning from an exemplar costs as much as measuring several shapes, so a small table takes fewer.
        count = np.clip(table.sizes["shape"] // _SHAPES_PER_EXEMPLAR, _MIN_EXEMPLARS, MAX_EXEMPLARS)
        exemplars = shapes[choose_exemplars(get_main_arcs(shapes), int(count))]
        atlas = learn_atlas(Curves.from_arcs(get_main_arcs(exemplars)), PoseConstraints(), None, 0)
        return FeatureSets(self.names, self.harmonics, atlas)

    def get_column_names(self, name: str) -> Sequence[str]:
        """Return the column names of the feature set `name`."""
        if name == "fourier":
            return [f"fourier_{letter}{k}" for k in range(1, self.harmonics + 1) for letter in "abcd"]
        return BASIC_MEASURES if name == "basic" else SIGNATURE_COLUMNS

    def measure_table(
        self, executor: Executor, table: xarray.Dataset
    ) -> Iterator[tuple[Shapes, dict[str, np.ndarray]]]:
        """Yield consecutive rows of `table` with their features by column name."""
        outputs: dict[str, Any] = {}
        for name in self.names:
            dtype = np.float32 if name == "signature" else float
            outputs[name] = ({f"{name}_column": len(self.get_column_names(name))}, dtype)
        outputs["message"] = ({}, object)
        seconds = sum(_SECONDS[name] for name in self.names)
        measure_slab = functools.partial(map_shapes, self._measure, outputs=outputs)
        for rows, values in compute_in_slabs(executor, table, measure_slab, "Measuring", seconds):
            columns: dict[str, np.ndarray] = {}
            for name in self.names:
                columns |= zip(self.get_column_names(name), np.ascontiguousarray(values[name].T), strict=True)
            yield rows, columns

    def _measure(self, shapes: Shapes) -> dict[str, np.ndarray]:
        regions = Regions(shapes)
        values = {"message": build_failure_messages(shapes, regions)}
        if "basic" in self.names:
            values["basic"] = np.column_stack([*compute_measures(shapes).values()])
        if "signature" in self.names:
            values["signature"] = compute_signatures(shapes)
        if self.atlas:
            values["fourier"] = np.full((len(shapes), 4 * self.harmonics), np.nan)
            for start in range(0, len(regions.rows), _BATCH):
                rows = regions.rows[start : start + _BATCH]
                descriptors = self._compute_fourier_descriptors(shapes[rows], self.atlas)
                values["fourier"][rows] = descriptors.reshape(len(rows), -1)
        return values

    def _compute_fourier_descriptors(self, shapes: Shapes, atlas: Atlas) -> np.ndarray:
        terms = compute_fourier_terms(Regions(shapes).get_main_outlines(), self.harmonics)
        # With y up, an outline from an image is the mirror image of its coordinates.
        terms = np.where(shapes.columns["y_down"][:, None, None], terms.conj(), terms)
        curves = Curves.from_arcs(get_main_arcs(shapes), 2 * COARSE_SAMPLES)
        return compute_elliptic_descriptors(terms, -atlas.compute_rotations(curves))
