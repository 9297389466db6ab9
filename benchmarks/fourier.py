"""Compare formlets with elliptic Fourier series (pyefd) at equal parameter counts.

    python benchmarks/fourier.py [sets] [bases] [difficult] [intricate]

An ellipse and k formlets have 6 + 4k parameters, as do a centre and k + 1 harmonics.
"""

import time

import numpy as np
import pyefd
import shapely

import common
import formlets
from formlets.kernels.geometry.distance import compute_hausdorff_distance, compute_ring_sizes
from formlets.kernels.geometry.rings import Rings
from synthetic_outlines import make_difficult_outlines, make_intricate_outlines

_MAX_OUTLINES = 200


def fit_fourier_curves(data, harmonics):
    """Return the total fitting time, and the reconstructed curve of each outline."""

    def fit_series():
        closed = (np.vstack([xy, xy[:1]]) for xy in data)
        return [
            (pyefd.elliptic_fourier_descriptors(xy, harmonics), pyefd.calculate_dc_coefficients(xy))
            for xy in closed
        ]

    seconds, series = common.time_call(fit_series, 1, time.process_time)
    return seconds, [pyefd.reconstruct_contour(terms, centre, 4097)[:-1] for terms, centre in series]


def evaluate_fourier(data, harmonics):
    """Return each outline's error, the time per outline, and a mask of self-intersecting curves."""
    seconds, curves = fit_fourier_curves(data, harmonics)
    targets = Rings.from_arrays(data)
    unit = 1 / compute_ring_sizes(targets)[:, None]
    errors = compute_hausdorff_distance(targets.scale(unit), Rings.from_arrays(curves).scale(unit))
    return errors, seconds / len(data), ~shapely.is_simple([shapely.LinearRing(xy) for xy in curves])


def evaluate_formlets(data, **options):
    formlets.encode(data[:1], workers=1, **options | {"k": 2})
    seconds, run = common.time_call(lambda: formlets.encode(data, workers=1, **options), 1, time.process_time)
    return run["error"].values, seconds / len(data), ~shapely.is_valid(formlets.decode(run))


def format_cells(errors, seconds, crossing):
    return f"{errors.mean():.5f}", f"{1000 * seconds:.1f}", f"{crossing.mean():.0%}"


def iter_data_sets():
    """Yield (name, outlines). Of these sets, only the even rows of `animals` were used for tuning."""
    for name in ("animals", "kimia", "corpus_callosum", "sample animals", "sample cells"):
        if (data := common.load_outlines(name)) is not None:
            data = data[1::2] if name == "animals" else data[:: len(data) // _MAX_OUTLINES + 1]
            yield f"{name}{', odd rows' * (name == 'animals')} ({len(data)})", data


def run_sets():
    columns = [
        f"{method} {metric}" for method in ("`refined`", "Fourier") for metric in ("error", "ms", "crossing")
    ]
    common.print_heading("Mean error, time and share of crossing curves", "Outlines", "k", *columns)
    for set_name, data in iter_data_sets():
        for k in (8, 16, 32, 64):
            common.print_row(
                set_name,
                k,
                *format_cells(*evaluate_formlets(data, k=k)),
                *format_cells(*evaluate_fourier(data, k + 1)),
            )


def run_bases():
    columns = "36 Gabor", "36 twisted", "24 oriented", "Fourier"
    common.print_heading("Mean error of `refined` with 150 numbers", "Outlines", *columns)
    for set_name, data in iter_data_sets():
        results = [
            evaluate_formlets(data, k=k, basis=basis)
            for k, basis in ((36, "gabor"), (36, "twisted"), (24, "oriented"))
        ]
        common.print_row(
            set_name, *(f"{errors.mean():.5f}" for errors, _, _ in [*results, evaluate_fourier(data, 37)])
        )


def run_difficult():
    common.print_heading(
        "Error with 134 numbers; * crosses itself", "Outline", "`fast`", "`refined`", "`best`", "Fourier"
    )
    names, data = map(list, zip(*make_difficult_outlines().items(), strict=True))
    results = [
        *(evaluate_formlets(data, method=method, k=32) for method in ("fast", "refined", "best")),
        evaluate_fourier(data, 33),
    ]
    for i, name in enumerate(names):
        common.print_row(
            name, *(f"{errors[i]:.5f}{'*' * int(crossing[i])}" for errors, _, crossing in results)
        )


def compute_overlaps(data, polygons):
    """Return the intersection over union, computed by Shapely independently of the package."""
    first, second = (shapely.make_valid(each) for each in ([*map(shapely.Polygon, data)], polygons))
    return shapely.area(shapely.intersection(first, second)) / shapely.area(shapely.union(first, second))


def run_intricate():
    """Measure overlap on new outlines: the guide was tuned on `make_intricate_outlines(seed=0)`."""
    outlines = make_intricate_outlines(seed=1)
    if (path := common.SHARED / "data" / "intricate.csv").exists():
        outlines = {shape.name: shape.rings[0] for shape in formlets.read(path)} | outlines
    columns = "By default", "Formlets", "Seconds", "Least of ten with k = 128", "Fourier with 518 numbers"
    common.print_heading("Overlap with the input", "Outline", *columns)
    formlets.encode([make_difficult_outlines()["comb, 10 teeth"]], workers=1)
    rng = np.random.default_rng(0)
    for name, xy in outlines.items():
        seconds, run = common.time_call(lambda xy=xy: formlets.encode([xy], workers=1))
        moved = [xy + 2e-4 * np.ptp(xy) * rng.uniform(-0.5, 0.5, xy.shape) for _ in range(10)]
        common.print_row(
            name,
            f"{compute_overlaps([xy], formlets.decode(run))[0]:.3f}",
            run["formlet_count"].item(),
            f"{seconds:.1f}",
            f"{compute_overlaps(moved, formlets.decode(formlets.encode(moved, k=128))).min():.3f}",
            f"{compute_overlaps([xy], shapely.polygons(fit_fourier_curves([xy], 129)[1]))[0]:.3f}",
        )


if __name__ == "__main__":
    common.run_selected_benchmarks(run_sets, run_bases, run_difficult, run_intricate)
