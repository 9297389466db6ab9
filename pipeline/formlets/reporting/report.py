"""The HTML report."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from formlets.coding.encoding import open
from formlets.core import kinds
from formlets.core.docstrings import document_options
from formlets.core.errors import FormletsError, OptionError
from formlets.core.paths import Location
from formlets.engine.blas_threads import with_single_threaded_blas
from formlets.io.output_checks import check_output_against_paths
from formlets.io.reading.input import is_dataset
from formlets.reporting.label_analysis import LabelAnalyser
from formlets.reporting.page.document import render_page
from formlets.reporting.page.markup import Attachments
from formlets.statistics.linear_model.permutation_tests import make_permutations
from formlets.storage.atomic import write_file_atomically
from formlets.storage.path import StorePath


@document_options
@with_single_threaded_blas
def report(stores: Any, output: Location, *, partial: bool = False) -> Path:
    """Write a self-contained HTML report. Each suitable label of a model is tested separately.

    Parameters
    ----------
    stores : path, xarray.Dataset or fitted model; or a list of them; or a dict of them by title
        The runs, sweeps, statistics and models to show.
    output : path
        The .html file to write.
    {RunOptions}

    Returns
    -------
    pathlib.Path
        The path of the report.

    Examples
    --------
    >>> import formlets
    >>> run = formlets.encode(formlets.read(formlets.sample())[:3], k=4)
    >>> formlets.report({"Three animals": run}, "report.html").name
    'report.html'
    """
    path = Path(output).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise OptionError(f"A report is an HTML file, so {path} must end in .html.")
    if isinstance(stores, Mapping) and not is_dataset(stores):
        items = list(stores.items())
    else:
        items = [(None, item) for item in (stores if isinstance(stores, list | tuple) else [stores])]
    results: dict[str, Any] = {}
    for number, (heading, item) in enumerate(items, 1):
        if isinstance(item, str | os.PathLike):
            check_output_against_paths(output, [item])
            heading = heading or StorePath.from_location(item).name
            item = open(item, partial=partial)
        dataset: Any = getattr(item, "dataset_", item)
        kind = kinds.get_kind(getattr(dataset, "attrs", {}))
        if kind is None or kind.report_sections is None:
            raise FormletsError(
                f"{heading or f'Item {number}'} is not a run, a sweep, a model or statistics."
            )
        heading = str(heading or kind.name)
        if kind is kinds.MODEL:
            dataset = LabelAnalyser(dataset, make_permutations(None, 0, None)).analyse_labels(())
        results[f"{heading} ({number})" if heading in results else heading] = dataset
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(render_page(results, Attachments()), encoding="utf-8")
    return path
