"""The output directory of `analyse`, whose manifest lets it reuse the stores that are finished."""

import contextlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray

from formlets.alignment.landmark_tables import read_sliders
from formlets.classification.classify import classify
from formlets.classification.validation import sample_training_rows
from formlets.coding.encoding import open
from formlets.core.dataset import read_label_values
from formlets.core.errors import FormletsError
from formlets.core.groupby import find_groups
from formlets.core.labels import as_text
from formlets.core.options import ComputeOptions, ModelOptions, ReadOptions
from formlets.core.paths import Location
from formlets.io.result_tables import require_local_directory
from formlets.model.comparison import map as map_model
from formlets.model.fitted_model import fit_model
from formlets.reporting.label_analysis import LabelAnalyser
from formlets.reporting.page.markup import sanitize_file_name
from formlets.statistics.linear_model.model_spec import LinearModelSpec
from formlets.storage.atomic import ANALYSIS_MARKER, write_file_atomically
from formlets.storage.opening import compute_result_checksum

_MAX_TRAINING_SHAPES = 8192
"""Half the limit of `classify`, at which cross-validation would need more memory than all other steps."""
_CLASSIFIER_OPTIONS = ("landmarks", "reflect", "orientation", "keep_cut")
_RESERVED_NAMES = ("tables", "figures", "findings.txt", "methods.txt")


class AnalysisDirectory:
    """A directory with a hidden manifest of the files written and of each store's configuration."""

    def __init__(self, location: Location) -> None:
        self.path = path = require_local_directory(location, "An analysis writes multiple files")
        self.shapes = path / "shapes.zarr"
        self._manifest: dict[str, Any] = {"stores": {}, "files": []}
        if (path / ANALYSIS_MARKER).exists():
            self._manifest = json.loads((path / ANALYSIS_MARKER).read_text("utf-8"))
        elif conflicts := [name for name in _RESERVED_NAMES if (path / name).exists()]:
            raise self._make_conflict_error(conflicts[0])

    def _make_conflict_error(self, name: str) -> FormletsError:
        return FormletsError(
            f"{self.path / name} exists and was not written by an analysis. Choose another directory."
        )

    def _save_manifest(self) -> None:
        with write_file_atomically(self.path / ANALYSIS_MARKER) as temporary_path:
            temporary_path.write_text(json.dumps(self._manifest), "utf-8")

    def has_store(self, name: str) -> bool:
        """Return whether the manifest lists a store called `name`."""
        return name in self._manifest["stores"]

    def open_or_build_store(self, name: str, config: Any, build: Callable[[Path], None]) -> xarray.Dataset:
        """Open the store `name`, calling `build` first unless the manifest's `config` and checksum match."""
        path = self.path / name
        config = json.dumps(config, sort_keys=True, default=repr)
        if (entry := self._manifest["stores"].get(name)) and entry["recipe"] == config:
            # A store that is missing or corrupt is rebuilt.
            with contextlib.suppress(FormletsError):
                result = open(path)
                if compute_result_checksum(result) == entry["checksum"]:
                    return result
        build(path)
        result = open(path)
        self._manifest["stores"][name] = {"recipe": config, "checksum": compute_result_checksum(result)}
        self._save_manifest()
        return result

    def replace_files(self, contents: Mapping[str, bytes]) -> None:
        """Write `contents` by relative path, and delete the other files that a previous analysis wrote."""
        previous_files = self._manifest["files"]
        for name in contents.keys() - {*previous_files, "report.html"}:
            if (self.path / name).exists():
                raise self._make_conflict_error(name)
        # Save the union first, so that after an interruption the manifest still lists every file written.
        self._manifest["files"] = sorted({*previous_files, *contents})
        self._save_manifest()
        for name, content in contents.items():
            with write_file_atomically(self.path / name) as temporary_path:
                temporary_path.write_bytes(content)
        for name in {*previous_files} - contents.keys():
            if (path := (self.path / name).resolve()).is_relative_to(self.path.resolve()):
                path.unlink(missing_ok=True)
        self._manifest["files"] = sorted(contents)
        self._save_manifest()


@dataclass(frozen=True)
class AnalysisStores:
    """The stores derived from the shapes in `directory`, which `fingerprint` identifies."""

    directory: AnalysisDirectory
    fingerprint: str
    read_options: ReadOptions
    model_options: ModelOptions
    compute_options: ComputeOptions
    client: Any
    progress: bool
    overwrite: bool

    @property
    def _shared_options(self) -> dict[str, Any]:
        """The compute options plus `kind`, since a store does not record an explicit `kind="outlines"`."""
        kind = self.read_options.kind
        return self.compute_options.specified | ({"kind": kind} if kind else {})

    @property
    def _model_config(self) -> list[Any]:
        sliders = self.model_options.sliders
        table = None if sliders is None else np.asarray(read_sliders(sliders, self.read_options)).tolist()
        return [self.fingerprint, replace(self.model_options, sliders=table).settings]

    @property
    def can_classify(self) -> bool:
        """Whether the model uses only `_CLASSIFIER_OPTIONS`, which a classifier's own matching supports."""
        supported_options = ModelOptions(**self._classifier_options)
        return self.model_options.sliders is None and self.model_options == supported_options

    @property
    def _classifier_options(self) -> dict[str, Any]:
        return {name: getattr(self.model_options, name) for name in _CLASSIFIER_OPTIONS}

    def _may_replace(self, name: str) -> bool:
        """Return whether `name` may be overwritten. A previous analysis's map or classifier always may."""
        return self.overwrite or self.directory.has_store(name)

    def build_model(self) -> xarray.Dataset:
        def write_store(path: Path) -> None:
            shapes, options = self.directory.shapes, self._shared_options
            fit_model(
                shapes, None, self.model_options, options, self.client, self.progress, path, self.overwrite
            )

        return self.directory.open_or_build_store("model.zarr", self._model_config, write_store)

    def build_classifier(self, label: str, unit: str | None, seed: int) -> xarray.Dataset:
        name = sanitize_file_name(f"classifier-{label}") + ".zarr"
        options: dict[str, Any] = {"by": label, "unit": unit, "seed": seed, "balanced": True}
        options |= self._classifier_options
        run_kwargs: dict[str, Any] = self._shared_options | {"client": self.client, "progress": self.progress}

        def write_store(path: Path) -> None:
            shapes = self._select_training_shapes(label, seed)
            classify(shapes, path, overwrite=self._may_replace(name), **options, **run_kwargs)

        return self.directory.open_or_build_store(name, [self.fingerprint, options], write_store)

    def _select_training_shapes(self, label: str, seed: int) -> Path | xarray.Dataset:
        """Return the path of the shapes store or, if it is large, a sample that preserves rare classes."""
        table = open(self.directory.shapes)
        if table.sizes["outline"] <= _MAX_TRAINING_SHAPES:
            return self.directory.shapes
        classes = find_groups([as_text(read_label_values(table, label))])[1]
        rows = sample_training_rows(classes, np.random.default_rng(seed), _MAX_TRAINING_SHAPES)[0]
        return table.isel(outline=rows)

    def build_map(self, model: xarray.Dataset, label: str, options: dict[str, Any]) -> xarray.Dataset:
        name = sanitize_file_name(f"map-{label}") + ".zarr"
        workers = self.compute_options.workers

        def write_store(path: Path) -> None:
            map_model(model, label, path, overwrite=self._may_replace(name), workers=workers, **options)

        return self.directory.open_or_build_store(name, [self._model_config, label, options], write_store)


@dataclass(frozen=True, kw_only=True)
class CachingLabelAnalyser(LabelAnalyser):
    """Caches each map in a store and, with `trains_classifiers`, a classifier for each categorical label."""

    stores: AnalysisStores
    trains_classifiers: bool

    def compute_map(self, spec: LinearModelSpec, reference: str | None) -> xarray.Dataset:
        options = {
            "formula": spec.formula,
            "reference": reference,
            "unit": spec.unit,
            "within": spec.within,
            "permutations": self.permutations.count,
            "seed": self.permutations.seed,
        }
        return self.stores.build_map(self.model, spec.by[0], options)

    def fit_classifier(self, label: str) -> xarray.Dataset | None:
        if not self.trains_classifiers:
            return None
        return self.stores.build_classifier(label, self.unit, self.permutations.seed)
