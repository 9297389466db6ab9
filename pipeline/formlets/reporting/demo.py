"""The bundled sample data, and a demo that uses it."""

from pathlib import Path
from typing import Any

import numpy as np

import formlets
from formlets.core.errors import OptionError
from formlets.core.paths import Location

_SAMPLES = {"animals": "animals.csv", "cells": "cells.csv.gz"}
_DEMO_ANIMALS = ("horse", "rabbit", "camel", "dolphin", "rooster", "giraffe")


def sample(name: str = "animals") -> Path:
    """Return the path of a bundled sample file.

    Parameters
    ----------
    name : {"animals", "cells"}
        99 silhouettes of animals, or 650 cells with the labels `line` and `treatment`.

    Returns
    -------
    pathlib.Path

    Examples
    --------
    >>> import formlets
    >>> formlets.sample("cells").name
    'cells.csv.gz'
    """
    if name not in _SAMPLES:
        raise OptionError(f"`name` must be one of {', '.join(_SAMPLES)}, not {name!r}.")
    package = Path(__file__).parents[1]
    # The samples are inside the package in a wheel, and at the repository root in a checkout.
    return (package / "data" if (package / "data").is_dir() else package.parents[1] / "data") / _SAMPLES[name]


def demo(folder: Location = "formlets-demo", *, progress: bool = False) -> dict[str, Path]:
    """Analyse the sample cells, encode the samples, complete and generate shapes, and write reports.

    Parameters
    ----------
    folder : path
        The output directory. A second run in the same directory resumes.
    progress : bool
        Whether to show progress on standard error.

    Returns
    -------
    dict of pathlib.Path
        The path of each result.

    Examples
    --------
    >>> import formlets
    >>> formlets.demo("tour")["report"].name
    'report.html'
    """
    from formlets.figures import runs
    from formlets.storage.atomic import write_file_atomically

    names = ["animals.zarr", "cells.zarr", "stats.zarr", "model.zarr", "completed.zarr", "random.svg"]
    names += ["growth.png", "findings.txt", "codes.html", "report.html"]
    paths = {Path(name).stem: Path(folder) / name for name in names}
    formlets.analyse(sample("cells"), folder, by="treatment", progress=progress)
    formlets.encode(sample("animals"), paths["animals"], progress=progress)
    formlets.encode(sample("cells"), paths["cells"], method="fast", k=32, progress=progress)
    formlets.stats(paths["cells"], paths["stats"], by="treatment", progress=progress)

    animals = formlets.read(sample())
    demo_shapes = animals[_DEMO_ANIMALS]
    occluded_outlines = dict(zip(_DEMO_ANIMALS, np.array(demo_shapes), strict=True))
    for outline in occluded_outlines.values():
        outline[100:130] = np.nan
    prior = animals[[name not in _DEMO_ANIMALS for name in animals.names]]
    formlets.complete(occluded_outlines, paths["completed"], prior=prior, progress=progress)
    random_shapes: Any = formlets.synth(12, like=paths["animals"], seed=0)
    tiled = [shape.rings[0] + (4.5 * (i % 4), 4.5 * (i // 4)) for i, shape in enumerate(random_shapes)]
    formlets.convert(tiled, paths["random"])
    with write_file_atomically(paths["growth"]) as temporary_path:
        figure = runs.growth_figure(demo_shapes, lambda k: formlets.encode(demo_shapes, k=k, workers=1))
        figure.savefig(temporary_path, dpi=110)
    formlets.report([paths[name] for name in ("animals", "cells", "stats", "completed")], paths["codes"])
    return paths
