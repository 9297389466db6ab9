"""Time every feature in Python and on the command line, on a small and a large input, against a peer.

    python benchmarks/features.py [ROUNDS]

The inputs are random shapes, which were not used for tuning. Each time is the minimum over ROUNDS (default
3). Features that process whole images or scenes get a twentieth as many inputs.
"""

import contextlib
import functools
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import common
import formlets
import peers
from formlets.cli.main import run

COUNTS = (20, 1000)
FEATURES = {
    "info": ("info in.csv", "pandas", peers.read_table),
    "convert to TPS": ("convert in.csv -o out.tps", "ktch", peers.to_tps),
    "info of TPS": ("info out.tps", "ktch", peers.from_tps),
    "convert to SVG": ("convert in.csv -o out.svg", "Shapely", peers.to_svg),
    "info of SVG": ("info out.svg", "svgelements", peers.from_svg),
    "convert to masks": ("convert in.csv -o out.masks/", "Pillow", peers.to_masks),
    "info of masks": ("info out.masks", "scikit-image", peers.from_masks),
    "encode, `fast`": ("encode in.csv -o out.zarr --method fast", "pyefd", peers.to_fourier),
    "decode": ("decode out.zarr -o out.csv", "pyefd", peers.from_fourier),
    "sweep of 4 cells": ("sweep in.csv -o out.sweep.zarr --method fast --vary k=1,2,3,4", "", None),
    "stats": ("stats out.zarr -o out.stats.zarr --by group", "", None),
    "measure": ("measure in.csv -o out.measures.csv", "Shapely", peers.measure_polygons),
    "measure, signature": ("measure in.csv -o out.measures.parquet --features signature", "", None),
    "distances": ("distances in.csv -o out.distances.npy", "", None),
    "index": ("index in.csv -o out.index.zarr", "", None),
    "search for all": ("search out.index.zarr -o out.hits.csv", "", None),
    "classify": (
        "classify in.csv --by group -o out.classifier.zarr",
        "ktch, scikit-learn",
        peers.classify_outlines,
    ),
    "predict": ("predict out.classifier.zarr in.csv -o out.classes.csv", "", None),
    "group": ("group in.csv -n 3 --by group -o out.groups.csv", "", None),
    "symmetry": ("symmetry in.csv", "", None),
    "align": ("align in.csv -o out.aligned.csv", "", None),
    "model fit, level set": (
        "model fit in.csv -o out.levels.zarr --kind levelset",
        "SciPy",
        peers.fit_level_sets,
    ),
    "model fit, points": (
        "model fit in.csv -o out.points.zarr --kind points",
        "ktch",
        peers.fit_fourier_model,
    ),
    "model project": (
        "model project out.points.zarr in.csv -o out.scores.csv",
        "ktch",
        peers.project_outlines,
    ),
    "model reconstruct": (
        "model reconstruct out.points.zarr in.csv -o out.back.csv",
        "ktch",
        peers.reconstruct_outlines,
    ),
    "model sample": ("model sample out.points.zarr -n {count} -o out.new.csv", "ktch", peers.sample_outlines),
    "model compare": ("model compare out.points.zarr --by group", "", None),
    "model map": ("model map out.points.zarr --by group -o out.map.zarr", "", None),
    "model fit, formlet": ("model fit in.csv -o out.model.zarr --kind formlet", "", None),
    "model sample, formlet": ("model sample out.model.zarr -n {count} -o out.new.csv", "", None),
    "model compare, formlet": ("model compare out.model.zarr --by group", "", None),
    "model landmark": (
        "model landmark out.model.zarr in.csv --examples marks.csv -o out.marks.csv",
        "",
        None,
    ),
    "model texture": (
        "model texture out.model.zarr in.masks --images in.masks -o out.images.zarr",
        "",
        None,
    ),
    "complete, `fast`": ("complete gaps.npy -o out.whole.zarr --method fast", "", None),
    "complete --prior": ("complete gaps.npy -o out.guessed.zarr --method fast --prior in.csv", "", None),
    "complete --occluder": (
        "complete behind -o out.joined.zarr --method fast --occluder bar.png",
        "scikit-image",
        peers.close_behind_bar,
    ),
    "assemble, of scenes": ("assemble fragments.csv -o out.assembled.csv", "", None),
    "model locate, in pictures": (
        "model locate out.model.zarr pictures -o out.found.csv",
        "scikit-image",
        peers.segment_chan_vese,
    ),
    "synth": ("synth -n {count} -o out.random.csv", "", None),
    "synth --like": ("synth -n {count} -o out.matched.csv --like in.csv", "", None),
    "morph": ("morph in.csv::0 in.csv::1 -o out.gif", "", None),
    "report": ("report out.zarr out.stats.zarr out.model.zarr -o out.html", "", None),
    "analyse": (
        "analyse in.csv --by group -o out.study",
        "ktch, scikit-learn, Matplotlib",
        peers.analyse_outlines,
    ),
}


def _write_images(count):
    """Write every mask occluded by a bar, and every twentieth mask with noise."""
    rng = np.random.default_rng(0)
    bar = np.abs(np.indices((256, 256))[1] - 128) < 8
    Image.fromarray(bar).save("bar.png")
    for directory in ("behind", "pictures"):
        Path(directory).mkdir()
    for number in range(count):
        mask = np.array(Image.open(f"in.masks/{number}.png")) > 0
        Image.fromarray(mask & ~bar).save(f"behind/{number}.png")
        if number % 20 == 0:
            noisy = np.clip(rng.normal(100 + 60 * mask, 30), 0, 255)
            Image.fromarray(noisy.astype(np.uint8)).save(f"pictures/{number}.png")


def _write_fragments(shapes):
    """Write scenes of three shapes side by side, each in four fragments."""
    curves = [
        formlets.Shape(
            f"{row}-{number}",
            [xy[:26] + np.array([2.5 * (row % 3), 0])],
            roles=["curve"],
            labels={"image": row // 3},
        )
        for row, ring in enumerate(shapes.rings.resample(128))
        for number, xy in enumerate(np.split(ring, 4))
    ]
    formlets.convert(curves, "fragments.csv")


@contextlib.contextmanager
def _prepare_inputs(count):
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        shapes = formlets.synth(count, seed=1)
        labelled = [formlets.Shape(s.name, s.rings, labels={"group": "ab"[int(s.name) % 2]}) for s in shapes]
        formlets.convert(labelled, "in.csv")
        formlets.convert(shapes, "in.masks/", image_size=256)
        for path in Path("in.masks").iterdir():
            # Saving again drops the embedded metadata, so the shape is read in pixel coordinates.
            Image.fromarray(np.array(Image.open(path))).save(path)
        gaps = shapes.rings.resample(128)
        marks = {
            name: [*ring[::43], ring.mean(axis=0)] for name, ring in zip(shapes.names[:3], gaps, strict=False)
        }
        formlets.convert(marks, "marks.csv", kind="landmarks")
        gaps[:, 20:40] = np.nan
        np.save("gaps.npy", gaps)
        _write_images(count)
        _write_fragments(shapes[: 3 * (count // 20 or 1)])
        yield [line.format(count=count).split() for line, _, _ in FEATURES.values()]


def _time_in_process(line):
    """Return the time of a command in this process, where libraries and kernels are already loaded."""
    with contextlib.redirect_stdout(None), contextlib.redirect_stderr(None):
        seconds, status = common.time_call(functools.partial(run, line))
    if status:
        raise RuntimeError(f"formlets {' '.join(line)} exited with status {status}")
    return seconds


def _time_features(count):
    with _prepare_inputs(count) as lines:
        commands = [common.time_command(*line) for line in lines]
    with _prepare_inputs(count) as lines:
        ours = [_time_in_process(line) for line in lines]
        return (
            commands,
            ours,
            [common.time_call(peer)[0] if peer else np.nan for _, _, peer in FEATURES.values()],
        )


def main(rounds=3):
    _time_features(6)
    columns = np.min(
        [[column for count in COUNTS for column in _time_features(count)] for _ in range(rounds)], axis=0
    )
    column_names = (
        f"{count:,}: {interface}" for count in COUNTS for interface in ("command", "Python", "peer")
    )
    common.print_heading("Seconds, by count of shapes", "Feature", "Peer", *column_names)
    for (name, (_, peer, _)), *times in zip(FEATURES.items(), *columns, strict=True):
        common.print_row(
            name,
            peer,
            *("" if np.isnan(seconds) else f"{seconds:.{2 + (seconds < 0.01)}f}" for seconds in times),
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
