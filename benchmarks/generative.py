"""Completion, assembly, synthesis and morphing. It needs the reference material in ../shared.

python benchmarks/generative.py [completion] [bars] [assembly] [occlusion] [synthesis] [morphing]
"""

import functools
import time
from unittest import mock

import numpy as np
import shapely
from scipy.optimize import linear_sum_assignment

import common
import formlets
from formlets.coding.pursuit import loop
from formlets.core.measures import compute_measures
from formlets.generative.shapelets import shapelet_pursuit
from formlets.kernels.geometry.contours import rasterise_rings

Y = common.load_yardstick()


def _load_outlines(name):
    return np.load(common.SHARED / f"data/{name}.npz")["outlines"].astype(float)


def _decode_curves(run, k=None):
    return [np.array(polygon.exterior.coords[:-1]) @ [1, 1j] for polygon in formlets.decode(run, k=k)]


def _compute_gap_error(targets, curves, share):
    pairs = enumerate(zip(targets, curves, strict=True))
    return np.mean([Y.gap_error(z, Y.resample(curve, 2048), Y.gap(row, share)) for row, (z, curve) in pairs])


def _complete_with_priors(data, targets, halves):
    curves = {}
    for half in (0, 1):
        rows = np.flatnonzero(halves == half)
        run = formlets.complete([data[i] for i in rows], prior=Y.as_xy(targets[halves != half]), workers=1)
        curves |= zip(rows, _decode_curves(run), strict=True)
    return [curves[row] for row in range(len(data))]


def run_completion():
    columns = "Guess", "Error", "Over the spline's", "ms an outline", "Crossing"
    common.print_heading("Error on the hidden stretch", "Outlines", "Hidden", *columns)
    for name, outlines, stretch in (
        ("horses", _load_outlines("horses"), 1),
        ("animals", np.load(common.SHARED / "data/animals.npy"), 50),
        ("hands", np.load(common.SHARED / "data/hands/hands.npy"), 1),
    ):
        targets = Y.as_complex(outlines.astype(float))
        for share in (0.1, 0.3):
            data = Y.hide(targets, share)
            halves = np.arange(len(targets)) // stretch % 2
            arcs = [np.roll(xy, -Y.gap(row, share)[-1], axis=0) for row, xy in enumerate(data)]
            arcs = [shapely.LineString(xy[np.isfinite(xy[:, 0])]) for xy in arcs]
            spline = np.mean([Y.spline_gap_error(z, Y.gap(row, share)) for row, z in enumerate(targets)])
            guesses = {
                "default": lambda data=data: _decode_curves(formlets.complete(data, workers=1)),
                "length unknown": lambda arcs=arcs: _decode_curves(formlets.complete(arcs, workers=1)),
                "prior from the other half": functools.partial(_complete_with_priors, data, targets, halves),
                "prior, length unknown": functools.partial(_complete_with_priors, arcs, targets, halves),
            }
            for case_name, guess in guesses.items():
                seconds, curves = common.time_call(guess, 1, time.process_time)
                error = _compute_gap_error(targets, curves, share)
                simple = [shapely.LinearRing(Y.as_xy(z)).is_simple for z in curves]
                figures = (
                    f"{error:.4f}",
                    f"{error / spline:.3f}",
                    f"{1000 * seconds / len(data):.0f}",
                    simple.count(False),
                )
                common.print_row(name, f"{share:.0%}", case_name, *figures)


def run_bars():
    """Complete the masks of 40 horses, each occluded by a bar a quarter of the horse's radius wide."""
    common.print_heading("Horses behind a bar", "Guess", "In one piece", "Overlap under the bar", "ms a mask")
    rng = np.random.default_rng(0)
    horses = _load_outlines("horses")
    rows, columns = np.indices((300, 300))
    cases = []
    for z in horses[:40] @ [1, 1j]:
        truth = rasterise_rings([Y.as_xy(70 * (z - z.mean()).conj() / z.std() + 150 + 150j)], rows.shape)
        across = ((columns + 1j * rows - 150 - 150j) * np.exp(2j * np.pi * rng.random())).real
        cases.append((truth, np.abs(across - rng.uniform(-35, 35)) < 70 / 8))
    for case_name, prior in (("smooth", None), ("prior of other horses", horses[40:])):
        results = []
        for truth, bar in cases:
            options = {"mask": "binary", "foreground": "light", "occluder": bar, "prior": prior, "workers": 1}
            seconds, shapes = common.time_call(functools.partial(formlets.fill_gaps, truth & ~bar, **options))
            mask = rasterise_rings(list(shapes.rings), rows.shape)
            overlap = (mask & truth)[bar].sum() / (mask | truth)[bar].sum()
            results.append((len(shapes) == 1, overlap, 1000 * seconds))
        connected_fraction, overlap, milliseconds = np.mean(results, axis=0)
        common.print_row(case_name, f"{connected_fraction:.0%}", f"{overlap:.2f}", f"{milliseconds:.0f}")


def _sample_standardised_outline(z, rng):
    """Return 256 points with a random start, a random rotation and a radius of about 1."""
    z = np.roll(Y.resample(z, 256), rng.integers(256))
    return (z - z.mean()) / z.std() * rng.uniform(0.85, 1.15) * np.exp(2j * np.pi * rng.random())


def _make_scene(horses, others, separation, hidden, rng):
    """Return four fragments each of two horses and four clutter curves, and their true groups."""
    curves = []
    for side, z in zip((-0.5, 0.5), rng.choice(horses, 2, replace=False), strict=True):
        ring = _sample_standardised_outline(z, rng) + side * separation
        counts = round(64 * (1 - hidden)) + rng.integers(-6, 7, 4)
        curves += [ring[64 * quarter :][:count] for quarter, count in enumerate(counts)]
    length = np.mean([np.abs(np.diff(z)).sum() for z in curves])
    for z in rng.choice(others, 4):
        z = _sample_standardised_outline(z, rng)[:45]
        z = (z - z.mean()) * length * rng.uniform(0.7, 1.2) / np.abs(np.diff(z)).sum()
        curves.append(z + rng.uniform(-1, 1) * (separation / 2 + 1) + 1j * rng.uniform(-1, 1))
    lines = [shapely.LineString(Y.as_xy(z[:: rng.choice([-1, 1])])) for z in curves]
    return lines, np.repeat([0, 1, -1], 4)


def _compute_grouping_accuracy(outlines, truth):
    """Return the accuracy, pairing each horse with at most one outline. Clutter must stay unassigned."""
    counts = np.array(
        [[np.sum((outlines == name) & (truth == horse)) for name in {*outlines} - {""}] for horse in (0, 1)]
    )
    return (counts[linear_sum_assignment(-counts)].sum() + np.sum((outlines == "") & (truth < 0))) / len(
        truth
    )


def run_assembly():
    common.print_heading(
        "Fragments grouped rightly, in 60 scenes", "Horses", "Hidden", "Without a prior", "With", "Seconds"
    )
    horses = _load_outlines("horses") @ [1, 1j]
    others = np.load(common.SHARED / "data/animals.npy").astype(float) @ [1, 1j]
    prior = formlets.read(Y.as_xy(horses[::2]))
    for case_name, separation in (("side by side", 3), ("overlapping", 1)):
        for hidden in (0.15, 0.3):
            rng = np.random.default_rng(7)
            scenes = [_make_scene(horses[1::2], others, separation, hidden, rng) for _ in range(60)]
            shares = []
            times = []
            for case_prior in (None, prior):
                start = time.perf_counter()
                assignments = [
                    formlets.assemble(lines, prior=case_prior).curves["outline"].to_numpy()
                    for lines, _ in scenes
                ]
                times.append(f"{(time.perf_counter() - start) / len(scenes):.2f}")
                accuracies = [
                    _compute_grouping_accuracy(each, scene[1])
                    for each, scene in zip(assignments, scenes, strict=True)
                ]
                shares.append(f"{np.mean(accuracies):.0%}")
            common.print_row(case_name, f"{hidden:.0%}", *shares, " and ".join(times))


def _encode_from_complete_ellipses(complete, data):
    """Pursue the visible points, but start from the ellipse of the whole outline, hidden points included."""
    shapes = [
        formlets.Shape(str(row), [xy], guessed=[np.isnan(seen[:, 0])], flags="placeholders")
        for row, (xy, seen) in enumerate(zip(complete, data, strict=True))
    ]
    fit = loop.fit_visible_embryos
    with mock.patch.object(loop, "fit_visible_embryos", lambda points, mask: fit(points, np.ones_like(mask))):
        return _decode_curves(formlets.complete(shapes, method="descent", workers=1))


def run_occlusion():
    """Reproduce the paper's Figure 9 at 32 components, on every fourth of its outlines."""
    ridges = (1e-2, 1e-4, 1e-6, 1e-8)
    column_names = (f"Shapelets, ridge {ridge:g}" for ridge in ridges)
    common.print_heading("Error on the hidden stretch", "Hidden", "First ellipse", "Formlets", *column_names)
    targets = Y.as_complex(np.array(common.load_outlines("hemera")[::4]))
    complete = Y.as_xy(np.array([Y.resample(z, 128) for z in targets]))
    complete_ellipses = loop.fit_visible_embryos(complete, np.ones(complete.shape[:2], bool))
    for share in (0.1, 0.3):
        data = Y.hide(targets, share)
        for case_name, ellipses, curves in (
            ("of the visible points", None, _decode_curves(formlets.complete(data, method="descent"))),
            ("of all points", complete_ellipses, _encode_from_complete_ellipses(complete, data)),
        ):
            shapelets = (shapelet_pursuit(data, 32, ridge, ellipses)[:, -1] @ [1, 1j] for ridge in ridges)
            errors = (f"{_compute_gap_error(targets, each, share):.4f}" for each in (curves, *shapelets))
            common.print_row(f"{share:.0%}", case_name, *errors)


def run_synthesis():
    names = ("solidity", "circularity", "elongation")
    common.print_heading("The 10th, 50th and 90th percentiles", "Shapes", *names, "Invalid", "A second")
    formlets.synth(2, like=formlets.sample())

    def print_percentiles(case_name, shapes, seconds=None):
        values = compute_measures(shapes[:5000], names)
        cells = (
            ", ".join(f"{value:.2f}" for value in np.percentile(values[name], [10, 50, 90])) for name in names
        )
        invalid = np.sum(~shapely.is_valid(shapes.polygons()))
        common.print_row(case_name, *cells, invalid, f"{len(shapes) / seconds:,.0f}" if seconds else "")

    seconds, shapes = common.time_call(functools.partial(formlets.synth, 20_000, seed=0))
    print_percentiles("20,000 plain", shapes, seconds)
    for name, data in (
        ("horses", _load_outlines("horses")),
        ("leaves", _load_outlines("leaves")),
        ("cells", formlets.sample("cells")),
    ):
        population = formlets.read(data)
        print_percentiles(f"The {name}", population)
        seconds, shapes = common.time_call(functools.partial(formlets.synth, 500, like=population, seed=0))
        print_percentiles("500 like them", shapes, seconds)


def run_morphing():
    common.print_heading(
        "Morphs of 25 frames between 20 pairs",
        "Outlines",
        "Largest step over the smallest: median",
        "Worst",
        "Crossing",
        "Time",
    )
    for name, data in (
        ("hands", np.load(common.SHARED / "data/hands/hands.npy")),
        ("animals", common.load_outlines("animals")[::9]),
    ):
        pairs = [(data[i], data[i + 20]) for i in range(20)]
        seconds, morphs = common.time_call(lambda pairs=pairs: [formlets.morph(a, b) for a, b in pairs])
        steps = [
            shapely.hausdorff_distance(frames.polygons()[1:], frames.polygons()[:-1]) for frames in morphs
        ]
        ratios = np.max(steps, axis=1) / np.min(steps, axis=1)
        crossing = sum(np.sum(~shapely.is_valid(frames.polygons())) for frames in morphs)
        common.print_row(
            name, f"{np.median(ratios):.2f}", f"{ratios.max():.2f}", crossing, f"{seconds / 20:.2f} s"
        )


if __name__ == "__main__":
    common.run_selected_benchmarks(
        run_completion,
        run_bars,
        run_assembly,
        run_occlusion,
        run_synthesis,
        run_morphing,
    )
