"""Alignment, shape models and statistics.

python benchmarks/models.py [alignment] [formlet_model] [level_sets] [million] [analysis]
"""

import functools
from pathlib import Path

import numpy as np
import shapely

import common
import formlets
from scaling import create_input_file, measure_command


def run_alignment():
    from ktch.landmark import GeneralizedProcrustesAnalysis

    common.print_heading("Aligning 10,000 × 128 landmarks", "`formlets.align`", "ktch", "Gain")
    rng = np.random.default_rng(0)
    z = (
        (common.make_outlines(1, 128)[0] + 5 * rng.normal(size=(10_000, 128, 2)))
        @ [1, 1j]
        * np.exp(7j * rng.random((10_000, 1)))
    )
    data = np.stack([z.real, z.imag], axis=-1)
    ours = common.time_call(lambda: formlets.align(data, landmarks=True, workers=1), 5)[0]
    theirs = common.time_call(
        lambda: GeneralizedProcrustesAnalysis(n_dim=2).fit_transform(data.reshape(10_000, -1))
    )[0]
    common.print_row(f"{ours:.3f} s", f"{theirs:.2f} s", f"{theirs / ours:.0f}×")


def _compute_held_out_error_ratio(hands, modes):
    """Return the ratio of the formlet model's error to the point model's, in four-fold cross-validation."""
    squares = np.zeros(2)
    for is_held_out in (np.arange(len(hands)) % 4 == fold for fold in range(4)):
        model = formlets.FormletModel(modes=modes, landmarks=True).fit(hands[~is_held_out])
        for z, scores in zip(hands[is_held_out] @ [1, 1j], model.transform(hands[is_held_out]), strict=True):
            turn = float(scores["zoom"]) * np.exp(1j * float(scores["angle"]))
            fits = (
                model.warp(scores, model.mean_),
                model.mean_ + (scores.values @ model.components_).reshape(-1, 2),
            )
            squares += [np.sum(np.abs(fit @ [1, 1j] - (z - z.mean()) / turn) ** 2) for fit in fits]
    return (squares[0] / squares[1]) ** 0.5


def run_formlet_model():
    columns = (
        "Modes",
        "Fit",
        "`sample`, each",
        "One of these",
        "Samples that cross",
        "The point model's",
        "Held-out error over the point model's",
    )
    common.print_heading("The formlet model, with 10,000 samples anywhere within ±3 SD", "Data", *columns)
    cases = [("sample cells", formlets.read(formlets.sample("cells")), {})]
    if (path := common.SHARED / "data/hands/hands.npy").exists():
        cases[:0] = [("hands", np.load(path), {"modes": modes, "landmarks": True}) for modes in (5, 10)]
    for name, data, options in cases:
        linear = formlets.PointModel(**options).fit(data)
        formlets.FormletModel(**options).fit(data[:9])
        fit, model = common.time_call(
            lambda data=data, options=options: formlets.FormletModel(**options).fit(data)
        )
        scores = (
            np.random.default_rng(0).uniform(-3, 3, (10_000, model.n_components_))
            * model.explained_variance_**0.5
        )
        seconds, samples = common.time_call(
            lambda model=model, scores=scores: model.inverse_transform(scores, workers=1)
        )
        rings = samples.polygons(), shapely.polygons(np.array(linear.inverse_transform(scores)))
        crossing = (f"{np.mean(~shapely.is_valid(polygons)):.1%}" for polygons in rings)
        error = f"{_compute_held_out_error_ratio(data, options['modes']):.3f}" if options else ""
        common.print_row(
            name,
            model.n_components_,
            f"{fit:.2f} s",
            f"{common.time_call(functools.partial(model.sample, 1000, workers=1))[0]:.1f} ms",
            f"{seconds / 10:.1f} ms",
            *crossing,
            error,
        )


def _print_resource_row(case_name, *line):
    seconds, command_memory, worker = measure_command(*line, "--workers", 2)
    common.print_row(
        case_name, f"{seconds:.0f} s", f"{command_memory:.0f} MB", f"{worker:.0f} MB" if worker else "none"
    )


def run_level_sets():
    common.print_heading("Peak memory with two workers", "Job", "Time", "Command", "Largest worker")
    with create_input_file(20_000) as (source, directory):
        _print_resource_row(
            "A level-set model of 20,000",
            "model",
            "fit",
            source,
            "-o",
            f"{directory}/m.zarr",
            "--kind",
            "levelset",
        )


def run_million():
    common.print_heading("Peak memory with two workers", "Job", "Time", "Command", "Largest worker")
    with create_input_file(1_000_000, 64) as (source, directory):
        features = ("--features", "basic,signature")
        _print_resource_row(
            "Measuring 1,000,000", "measure", source, "-o", f"{directory}/table.parquet", *features
        )
        common.time_command(
            "encode", source, "-o", run := f"{directory}/run.zarr", "--method", "fast", "-k", 1
        )
        _print_resource_row("Statistics of 1,000,000", "stats", run, "-o", f"{directory}/stats.zarr")
        _print_resource_row(
            "A point model of 1,000,000", "model", "fit", run, "--kind", "points", "-o", f"{directory}/m.zarr"
        )
        stores = (run, f"{directory}/stats.zarr", f"{directory}/m.zarr")
        page = Path(directory, "report.html")
        seconds = common.time_command("report", *stores, "-o", page)
        print(f"\nTheir report: {seconds:.0f} s, {page.stat().st_size / 1e6:.1f} MB")


def run_analysis():
    """Time `analyse` on the sample cells, with compiled kernels, and on 100,000 outlines in four groups."""
    common.print_heading("Peak memory with two workers", "Job", "Time", "Command", "Largest worker")
    with create_input_file(100_000, 128) as (source, directory):
        cells = ("analyse", formlets.sample("cells"), "--by", "treatment")
        common.time_command(*cells, "-o", f"{directory}/compiling")
        _print_resource_row("`analyse` of the 650 sample cells", *cells, "-o", f"{directory}/cells")
        labels = Path(directory, "labels.csv")
        labels.write_text("name,group\n" + "".join(f"{row},{'abcd'[row % 4]}\n" for row in range(100_000)))
        many = ("analyse", source, "--labels", labels, "--by", "group")
        _print_resource_row("`analyse` of 100,000 outlines", *many, "-o", f"{directory}/many")


if __name__ == "__main__":
    common.run_selected_benchmarks(
        run_alignment,
        run_formlet_model,
        run_level_sets,
        run_million,
        run_analysis,
    )
