"""Reject an output path that would overwrite an input, including the source files of a run or model."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from formlets.core.attributes import get_dict_attribute
from formlets.core.errors import FormletsError, OptionError
from formlets.core.labels import as_text
from formlets.core.paths import Location
from formlets.io.formats.export_signature import read_signature
from formlets.storage.path import StorePath


def check_output_against_input(
    output: Location, paths: Iterable[StorePath], datasets: Iterable[Any], sources: Iterable[str]
) -> None:
    """Raise if `output` would overwrite one of an input's `paths`, or a file that its shapes came from."""
    path = StorePath.from_location(output)
    check_output_against_paths(path, paths)
    if path.local and path.local.is_file():
        for dataset in datasets:
            check_output_against_dataset(output, dataset)
        _check_output_against_sources(path, path.local, set(sources))


def check_output_against_paths(
    location: Location | StorePath | None, inputs: Iterable[Location | StorePath]
) -> None:
    """Raise if the output at `location` equals, contains or is inside one of `inputs`."""
    if location is None:
        return
    output = StorePath.from_location(location)
    exists = output.local is not None and output.local.exists()
    for path in map(StorePath.from_location, inputs):
        is_within = f"{output.url}/".startswith(f"{path.url}/")
        if not is_within and exists and output.local and path.local and path.local.exists():
            is_within = path.local.samefile(output.local) or output.local in path.local.resolve().parents
        if is_within:
            reason = "is an input" if len(path.url) >= len(output.url) else f"lies in the input {path}"
            raise FormletsError(f"{output} {reason}, and inputs are never replaced. Choose another output.")


def check_output_against_dataset(output: Location | None, dataset: Any) -> None:
    """Raise if `output` is an input of `dataset`, which is a run or a model."""
    if output is None:
        return
    path = StorePath.from_location(output)
    check_output_against_paths(path, map(StorePath, get_dict_attribute(dataset, "inputs")))
    if "source" in dataset.variables and path.local and path.local.is_file():
        _check_output_against_sources(path, path.local, set(as_text(dataset["source"].values.ravel())))


def require_distinct_outputs(subject: str, *outputs: Location | None) -> None:
    """Raise if two of `outputs`, which `subject` names, resolve to the same path. None is ignored."""
    paths = [Path(output).expanduser().resolve() for output in outputs if output is not None]
    if len(set(paths)) < len(paths):
        raise OptionError(f"{subject} must be different files.")


def _check_output_against_sources(output: StorePath, file: Path, sources: Iterable[str]) -> None:
    """Raise if `output`, the existing local `file`, is one of `sources`, the values of the column `source`.

    A source may have been moved, and store format 1 recorded only relative paths. So also raise if `output`
    has the file name of a source that cannot be found, unless formlets wrote that file.
    """
    for source in map(Path, filter(None, sources)):
        if source.is_absolute() and source.exists():
            if source.samefile(file):
                raise FormletsError(
                    f"{output} is the input that these shapes came from, and inputs are never replaced. "
                    "Choose another output."
                )
        elif source.name == output.name and read_signature(file) is None:
            raise FormletsError(
                f"{output} has the name of the input that these shapes came from, and inputs are never "
                "replaced. Choose another output."
            )
