"""Correspondence and warps. All but `speed` need the reference material in ../shared.

`karcher` also needs `pip install fdasrsf`, and takes seven minutes.

python benchmarks/matching.py [landmarks] [means] [speed] [karcher] [registration] [members]
"""

import contextlib
import sys
import time

import numpy as np
import shapely
from scipy.interpolate import RBFInterpolator

import common
import formlets
from formlets.alignment.warping.mean_warper import MeanWarper
from formlets.model.reconstruction import get_model_template

sys.path.append(str(common.SHARED))
with contextlib.suppress(ImportError):
    import scores

LANDMARK_SETS = {"hands": "hands/outlines", "hearts": "hearts", "grapes": "grapes"}
MATCHES = {"elastic": {}, "elastic, 256 points": {"points": 256}, "arc": {"match": "arc"}}
KARCHER_SHAPES = 8
KARCHER_POINTS = 100


def _load_data(file):
    return np.load(common.SHARED / f"data/{file}.npz")


def _load_rotated(file, seed=0, count=None):
    """Return outlines and their landmarks, each pair rotated at random."""
    data = _load_data(file)
    rows = np.linspace(0, len(data["outlines"]) - 1, count or len(data["outlines"])).astype(int)
    rotations = np.exp(2j * np.pi * np.random.default_rng(seed).random((len(rows), 1)))
    return [scores.as_xy(data[name][rows] @ [1, 1j] * rotations) for name in ("outlines", "landmarks")]


def _summarise_errors(errors):
    return f"{np.median(errors):.3f}", int((errors.mean(axis=1) > 0.6).sum())


def run_landmarks():
    common.print_heading("Landmarks", "Outlines", "Match", "Median error", "Turned wrongly")
    for name, file in LANDMARK_SETS.items():
        outlines, marks = _load_rotated(file)
        for case_name, options in MATCHES.items():
            points = formlets.correspond(outlines, **options)["points"].values
            common.print_row(
                name, case_name, *_summarise_errors(scores.landmark_errors(points, marks, outlines))
            )


def _compute_relative_lengths(xy):
    z = xy @ [1, 1j]
    return np.abs(z - np.roll(z, 1, axis=-1)).sum(axis=-1) / z.std(axis=-1)


def _compute_sum_of_squares(aligned):
    return ((aligned - aligned.mean(axis=0)) ** 2).sum()


def run_means():
    columns = "Length that the mean horse keeps", "Leaves: within species, over each species alone"
    common.print_heading("Means", "Match", *columns)
    horses = scores.scrambled(_load_data("horses")["outlines"])
    leaves = scores.scrambled(_load_data("leaves")["outlines"])
    labels = _load_data("leaves")["labels"]
    species = [labels == label for label in np.unique(labels)]
    for case_name, options in MATCHES.items():
        length_ratio = (
            _compute_relative_lengths(formlets.align(horses, **options)["mean"].values)
            / _compute_relative_lengths(horses).mean()
        )
        aligned = formlets.align(leaves, **options)["aligned"].values
        together = sum(_compute_sum_of_squares(aligned[rows]) for rows in species)
        alone = sum(
            _compute_sum_of_squares(formlets.align(leaves[rows], **options)["aligned"].values)
            for rows in species
        )
        common.print_row(case_name, f"{length_ratio:.2f}", f"{together / alone:.2f}")


def run_speed():
    common.print_heading(
        "ms an outline on one core, with learning the template", "Outlines", "elastic", "arc"
    )
    formlets.align(common.make_outlines(20))
    for count in (200, 2000, 20_000):
        shapes = formlets.read(common.make_outlines(count))
        seconds = [
            common.time_call(lambda: formlets.align(shapes, match=match, workers=1), 3)[0]  # noqa: B023
            for match in ("elastic", "arc")
        ]
        common.print_row(f"{count:,}", *(f"{1000 * each / count:.2f}" for each in seconds))


def _compute_karcher_points(outlines):
    """Return the points of each outline that fdasrsf matches to the Karcher mean."""
    from fdasrsf import curve_functions, fdacurve

    rings = np.array([scores.resample(ring @ [1, 1j], KARCHER_POINTS - 1) for ring in outlines])
    closed = scores.as_xy(np.c_[rings, rings[:, :1]])
    curves = fdacurve(closed.T.copy(), mode="C", N=KARCHER_POINTS)
    with contextlib.redirect_stdout(None):
        curves.karcher_mean(cores=1)
    points = []
    for ring, velocity in zip(closed, curves.q.T, strict=True):
        matched, rotation, gamma = curve_functions.find_rotation_and_seed_unique(curves.q_mean, velocity.T, 1)
        # fdasrsf does not return the start index that it selected, so search for it again.
        trials = [
            curve_functions.group_action_by_gamma(
                rotation @ curve_functions.shift_f(velocity.T, start), gamma
            )
            for start in range(KARCHER_POINTS)
        ]
        start = np.argmax([(trial * matched).sum() for trial in trials])
        shifted = curve_functions.shift_f(ring.T, start)
        points.append(curve_functions.group_action_by_gamma_coord(shifted, gamma).T[:-1])
    return np.array(points)


def run_karcher():
    columns = "Method", "Processor time", "Median error", "Turned wrongly"
    common.print_heading(f"{KARCHER_SHAPES} outlines beside fdasrsf", "Outlines", *columns)
    formlets.align(common.make_outlines(20))
    methods = {
        "`correspond`": lambda outlines: formlets.correspond(outlines, workers=1)["points"].values,
        "Karcher mean": _compute_karcher_points,
    }
    for name, file in LANDMARK_SETS.items():
        outlines, marks = _load_rotated(file, count=KARCHER_SHAPES)
        for case_name, method in methods.items():
            seconds, points = common.time_call(lambda: method(outlines), 1, time.process_time)  # noqa: B023
            common.print_row(
                name,
                case_name,
                f"{seconds:.3g} s",
                *_summarise_errors(scores.landmark_errors(points, marks, outlines)),
            )


def _evaluate_warp(warp, source, target):
    """Return the distortion, the overlap, and whether central differences show a fold."""
    inside = scores.inside(source)
    overlap = scores.overlap(shapely.Polygon(warp(source)), shapely.Polygon(target))
    return scores.distortion(warp, inside), overlap, scores.area_change(warp, inside).min() <= 0


def _print_warp_row(case_name, seconds, metrics):
    distortions, overlaps, folds = np.transpose(metrics)
    figures = f"{distortions.mean():.3f}", f"{overlaps.mean():.3f}", f"{folds.sum():.0f} of {len(folds)}"
    common.print_row(case_name, *figures, f"{1000 * seconds / len(folds):.1f}")


def run_registration():
    common.print_heading("`register`", "Pairs", "Distortion", "Overlap", "Seem to fold", "ms")
    hands, horses = (scores.scrambled(_load_data(file)["outlines"]) for file in ("hands/outlines", "horses"))
    formlets.register(hands[0], hands[1])
    for case_name, sources, targets in (
        ("hands", hands[::2], hands[1::2]),
        ("horses", horses[::2], horses[1::2]),
        ("horses and sheared copies", horses[:20], horses[:20] @ [[1.3, 0], [0.5, 0.8]]),
    ):
        seconds, warps = common.time_call(lambda: list(map(formlets.register, sources, targets, strict=True)))  # noqa: B023
        _print_warp_row(case_name, seconds, list(map(_evaluate_warp, warps, sources, targets, strict=True)))


def run_members():
    common.print_heading(
        "The mean onto each member", "Outlines", "Distortion", "Overlap", "Seem to fold", "ms"
    )
    for name, file in (("hands", "hands/outlines"), ("horses", "horses"), ("grapes", "grapes")):
        outlines = _load_data(file)["outlines"]
        warper = MeanWarper(get_model_template(formlets.model.fit(outlines).dataset_))
        points = formlets.correspond(outlines)["points"].values
        seconds, warps = common.time_call(lambda: [warper.warp_onto(each, False) for each in points], 2)  # noqa: B023
        _print_warp_row(
            name,
            seconds,
            [_evaluate_warp(warp, warper.outline, each) for warp, each in zip(warps, outlines, strict=True)],
        )

    veins = _load_data("grapes")["inside"]
    splines = [RBFInterpolator(each, warper.outline) for each in points]
    ours = np.mean([warp.inverse(junctions) for warp, junctions in zip(warps, veins, strict=True)], axis=0)
    theirs = np.mean([spline(junctions) for spline, junctions in zip(splines, veins, strict=True)], axis=0)
    radii = (outlines @ [1, 1j]).std(axis=1, keepdims=True)
    for case_name, guesses in (
        ("the warp", [warp(ours) for warp in warps]),
        ("a thin-plate spline", [RBFInterpolator(warper.outline, each)(theirs) for each in points]),
    ):
        error = np.mean(np.linalg.norm(guesses - veins, axis=2) / radii)
        print(f"\nVein junctions are off by {error:.3f} with {case_name}.")


if __name__ == "__main__":
    everything = (
        run_landmarks,
        run_means,
        run_speed,
        run_karcher,
        run_registration,
        run_members,
    )
    common.run_selected_benchmarks(*(everything if "scores" in sys.modules else (run_speed,)))
