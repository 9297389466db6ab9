"""False-positive rate, power and run time of the permutation tests."""

import functools

import numpy as np

import common
import formlets
from formlets.engine.executor import Executor
from formlets.statistics.linear_model.anova import test_term
from formlets.statistics.linear_model.model_spec import LinearModelSpec
from formlets.statistics.linear_model.permutation_tests import Permutations
from formlets.statistics.responses import Responses

NULL_SETS = 1500
MAP_TRIALS = 200
ANGLES = 2 * np.pi * np.arange(200) / 200
BASE = (1 + 0.25 * np.cos(2 * ANGLES) + 0.15 * np.cos(3 * ANGLES + 1) + 0.1 * np.sin(5 * ANGLES)) * np.exp(
    1j * ANGLES
)


def make_designs(rng):
    """Return (noise per shape, labels, comparison options) for each design, by name."""

    def draw_noise(*shape):
        return rng.normal(size=(*shape, 8, 2))

    def make_groups(*counts):
        return np.repeat([*"abcd"[: len(counts)]], counts)

    def draw_dishes(counts):
        dish = np.repeat(np.arange(len(counts)), counts)
        return 0.1**0.5 * draw_noise(len(counts))[dish] + 0.9**0.5 * draw_noise(len(dish)), dish

    unequal, dish = draw_dishes([3] * 4 + [30] * 8)
    equal, image = draw_dishes([15] * 10)
    dose = rng.lognormal(0, 0.6, 40)
    site = np.arange(48) // 12
    pair = np.arange(30) % 15
    spread = np.repeat([2, 1], [8, 60])[:, None, None]
    return {
        "Balanced, 20 and 20": (draw_noise(40), {"x": make_groups(20, 20)}, {}),
        "Unbalanced, 8 and 60": (draw_noise(68), {"x": make_groups(8, 60)}, {}),
        "Four blocks of 12": (
            draw_noise(48) + 2 * draw_noise(4)[site],
            {"x": np.tile(make_groups(6, 6), 4), "site": site},
            {"within": "site"},
        ),
        "15 pairs": (
            draw_noise(30) + 2 * draw_noise(15)[pair],
            {"x": make_groups(15, 15), "pair": pair},
            {"within": "pair"},
        ),
        "8 and 60, the 8 with twice the SD": (draw_noise(68) * spread, {"x": make_groups(8, 60)}, {}),
        "8 and 60, the 60 with twice the SD": (draw_noise(68) * (3 - spread), {"x": make_groups(8, 60)}, {}),
        "4 dishes of 3 and 8 of 30, as units": (
            unequal,
            {"x": make_groups(12, 240), "dish": dish},
            {"unit": "dish"},
        ),
        "5 and 5 images of 15, no unit named": (equal, {"x": make_groups(75, 75), "image": image}, {}),
        "A skewed covariate": (draw_noise(40), {"x": dose}, {}),
        "The same, with the SD in proportion": (draw_noise(40) * dose[:, None, None], {"x": dose}, {}),
    }


def compute_p_values(noise, labels, options, rng):
    """Fit a landmark model and return `p` and `p_classical` of `by="x"`, as `compare` computes them."""
    points = (np.c_[BASE.real, BASE.imag][::25] + 0.03 * noise) * rng.lognormal(0, 0.2, (len(noise), 1, 1))
    shapes = formlets.read(points, kind="landmarks").with_labels(
        {k: np.asarray(v, object if v.dtype.kind == "U" else None) for k, v in labels.items()}
    )
    model = formlets.PointModel(landmarks=True).fit(shapes).dataset_
    study, mask = LinearModelSpec(None, ("x",), **options).build_study(model)
    permutations = Permutations(199, int(rng.integers(2**32)), Executor.from_thread_count(1))
    row = test_term(study, "x", Responses.from_model(model, mask).compute_values("shape"), "II", permutations)
    return row.p, row.p_classical


def run_false_positives():
    rng = np.random.default_rng(0)
    print(f"| Null design, {NULL_SETS:,} sets | p | Classical p |\n|---|---|---|")
    for case_name in make_designs(rng):
        rates = np.mean(
            [
                np.less_equal(compute_p_values(*make_designs(rng)[case_name], rng), 0.05)
                for _ in range(NULL_SETS)
            ],
            axis=0,
        )
        print(f"| {case_name} | {rates[0]:.1%} | {rates[1]:.1%} |", flush=True)


def run_power():
    rng = np.random.default_rng(1)
    for count, shift in ((20, 1.1), (6, 2.2)):
        p_value_pairs = []
        for _ in range(NULL_SETS // 2):
            noise = rng.normal(size=(2 * count, 8, 2))
            noise[:count, 3, 0] += shift
            p_value_pairs.append(compute_p_values(noise, {"x": np.repeat(["a", "b"], count)}, {}, rng))
        rates = np.less_equal(p_value_pairs, 0.05).mean(axis=0)
        print(f"| Power, {count} and {count} | {rates[0]:.1%} | {rates[1]:.1%} |", flush=True)


def make_outlines(rng, count, bump=0.0, bump_angle=1.0, **labels):
    """Return smoothly varying outlines and their random poses. The first half has a bump at `bump_angle`."""
    harmonics = np.arange(2, 12)
    waves = np.exp(1j * np.outer(harmonics, ANGLES))
    radii = 1 + (0.04 / harmonics * (rng.normal(size=(count, 10, 2)) @ [1, 1j]) @ waves).real
    radii[: count // 2] += bump * np.exp(30 * (np.cos(ANGLES - bump_angle) - 1))
    z = BASE * radii * rng.uniform(20, 60, (count, 1)) * np.exp(2j * np.pi * rng.random((count, 1)))
    labels = {"x": np.repeat(np.array(["bumped", "plain"], object), count // 2)} | labels
    return formlets.read(np.stack([z.real, z.imag], axis=-1)).with_labels(labels), z / BASE / radii


def run_maps():
    rng = np.random.default_rng(2)
    for bump, count in ((0, 40), (0.1, 40), (0.25, 40), (0.1, 400)):
        results = []
        for _ in range(MAP_TRIALS if not bump else MAP_TRIALS // 2):
            bump_angle = rng.uniform(0, 2 * np.pi)
            shapes, poses = make_outlines(rng, count, bump, bump_angle)
            model = formlets.PointModel().fit(shapes)
            difference_map = formlets.model.map(
                model, "x", reference="plain", permutations=199, seed=None
            ).isel(contrast=0)
            # The shapes without a bump give the polar angle of each point of the mean.
            points = np.array(model.reconstruct(shapes[count // 2 :])) @ [1, 1j] / poses[count // 2 :, :1]
            distances = np.abs(np.angle(points.mean(axis=0) * np.exp(-1j * bump_angle)))[
                difference_map["significant"].values
            ]
            centre = (difference_map["before"].values @ [1, 1j])[
                np.abs(np.angle(points.mean(axis=0) * np.exp(-1j * bump_angle))).argmin()
            ]
            reach = (
                np.abs(difference_map["sites"].values @ [1, 1j] - centre)[
                    difference_map["area_significant"].values
                ]
                * len(points[0]) ** 0.5
            )
            results.append(
                (
                    len(distances) + len(reach) > 0,
                    (distances < 0.2).any(),
                    (distances > 0.6).any(),
                    (reach > 0.8).any(),
                )
            )
        anywhere, there, elsewhere, inside = np.mean(results, axis=0)
        if bump:
            print(
                f"| A bump of {bump:.0%} on half of {count} | there {there:.0%} | elsewhere "
                f"{elsewhere:.0%}, inside {inside:.0%} |",
                flush=True,
            )
        else:
            print(f"| Null maps with a region, {MAP_TRIALS} sets | {anywhere:.1%} | |", flush=True)


def run_speed():
    rng = np.random.default_rng(3)
    cases = {
        "600 shapes in 30 groups": (600, {"x": np.arange(600) % 30}, {}),
        "3,000 shapes in 1,500 blocks": (3000, {"block": np.arange(3000) % 1500}, {"within": "block"}),
        "100,000 shapes in 4 groups": (100_000, {"x": np.arange(100_000) % 4}, {}),
    }
    for case_name, (count, labels, options) in cases.items():
        model = formlets.PointModel().fit(make_outlines(rng, count, **labels)[0])
        compare = functools.partial(model.compare, "x", **options)
        seconds, result = common.time_call(compare, 3 if count < 10_000 else 1)
        common.print_row(case_name, f"{result.sizes['pair']} pairs", f"{seconds:.1f} s")


if __name__ == "__main__":
    common.run_selected_benchmarks(run_false_positives, run_power, run_maps, run_speed)
