"""Measuring, classifying and searching: accuracy on the reference sets, and speed beside peers."""

import contextlib
import functools
import importlib
import sys
import tempfile

import numpy as np
import shapely

import common
import formlets
from formlets.kernels.features.elastic_distance import compute_pair_distances

sys.path[:0] = [str(common.SHARED), str(common.SHARED / "studies")]
scores = importlib.import_module("scores")


def iter_labelled_sets():
    """Yield (name, outlines, classes) for each reference set, with random poses and start points."""
    for name in ("leaves", "mpeg7", "hearts", "kimia"):
        data = np.load(common.SHARED / f"data/{name}.npz")
        yield name, scores.scrambled(data["outlines"]), data["labels"]
    cells = formlets.read(formlets.sample("cells"))
    outlines = cells.rings.take(cells.main_rings).resample(512)
    yield "cells", scores.scrambled(outlines), cells.labels["line"] + cells.labels["treatment"]


def run_accuracy():
    print(
        "| Set | Classifier | Signature alone | Aligned points alone | Bullseye | Re-ranked |\n"
        + "|---" * 6
        + "|"
    )
    for name, outlines, labels in iter_labelled_sets():
        points = formlets.align(outlines)["aligned"].values.reshape(len(outlines), -1)
        metrics = [
            scores.accuracy(outlines, labels, formlets.ShapeClassifier()),
            scores.accuracy(formlets.ShapeFeatures().fit_transform(outlines), labels),
            scores.accuracy(points, labels),
            *(
                scores.bullseye(formlets.distances(outlines, rerank=rerank).values, labels)
                for rerank in (False, True)
            ),
        ]
        print(f"| {name} | {' | '.join(f'{metric:.1%}' for metric in metrics)} |", flush=True)


def measure_seconds(function, *arguments, rounds=3):
    return common.time_call(functools.partial(function, *arguments), rounds)[0]


def run_speed():
    import pyefd
    from ktch.harmonic import EllipticFourierAnalysis
    from skimage import measure

    retrieval = importlib.import_module("retrieval")
    outlines = scores.scrambled(np.load(common.SHARED / "data/mpeg7.npz")["outlines"])
    large_set = np.concatenate([outlines] * 10)
    subset = outlines[::3]
    image = np.zeros((2000, 2000), np.uint16)
    y, x = np.mgrid[:100, :100]
    for index, ring in enumerate(outlines[::3][:400]):
        polygon = shapely.Polygon(5 + 90 * (ring - ring.min(axis=0)) / np.ptp(ring, axis=0).max())
        image[y + index // 20 * 100, x + index % 20 * 100] = (index + 1) * shapely.contains_xy(polygon, x, y)
    properties = (
        "area perimeter centroid bbox axis_major_length orientation solidity feret_diameter_max euler_number"
    )

    def make_measure_call(data, features, **options):
        return lambda: formlets.measure(data, features=features, workers=1, **options)

    cases = [
        (
            "Signature",
            len(large_set),
            make_measure_call(large_set, "signature"),
            "the study",
            len(outlines),
            lambda: retrieval.signature(outlines),
        ),
        (
            "Basic, from a label image",
            400,
            make_measure_call(image, "basic", mask="labels"),
            "regionprops",
            400,
            lambda: measure.regionprops_table(image, properties=properties.split()),
        ),
        *(
            (
                f"Fourier, {len(data):,} outlines",
                len(data),
                make_measure_call(data, "fourier"),
                "pyefd",
                len(subset),
                lambda: [pyefd.elliptic_fourier_descriptors(xy, 20, normalize=True) for xy in subset],
            )
            for data in (outlines, large_set)
        ),
        (
            "Fourier",
            len(large_set),
            make_measure_call(large_set, "fourier"),
            "ktch",
            len(subset),
            lambda: EllipticFourierAnalysis(20).fit_transform(subset),
        ),
    ]
    pairs = len(subset) * (len(subset) - 1) // 2
    cases.append(
        (
            "Distance, a pair",
            pairs,
            lambda: formlets.distances(subset, workers=1),
            "the study",
            pairs,
            lambda: retrieval.distances(subset),
        )
    )
    with contextlib.suppress(ImportError):
        from fdasrsf import curve_functions

        elastic_subset = np.ascontiguousarray(scores.as_xy(scores.evenly(subset[:4], 100)).swapaxes(1, 2))
        cases.append(
            (
                *cases[-1][:3],
                "fdasrsf",
                3,
                lambda: [
                    curve_functions.elastic_distance_curve(
                        elastic_subset[0].copy(), peer_function.copy(), closed=1
                    )
                    for peer_function in elastic_subset[1:]
                ],
            )
        )
    print("| On one core | formlets | Peer | Its time | Ratio |\n" + "|---" * 5 + "|")
    for case_name, count, function, peer, peer_count, peer_function in cases:
        our_seconds = measure_seconds(function) / count
        peer_seconds = measure_seconds(peer_function, rounds=2) / peer_count
        print(
            f"| {case_name} | {1e6 * our_seconds:,.0f} µs | {peer} | {1e6 * peer_seconds:,.0f} µs | "
            f"{peer_seconds / our_seconds:,.1f} |",
            flush=True,
        )


def make_deformed_outlines(count, seed):
    """Return outlines sampled from the reference sets, each with a random smooth deformation."""
    rng = np.random.default_rng(seed)
    names = ("leaves", "mpeg7", "horses", "hearts")
    pool = np.concatenate(
        [scores.evenly(np.load(common.SHARED / f"data/{name}.npz")["outlines"], 256) for name in names]
    )
    z = pool[rng.integers(len(pool), size=count)]
    for _ in range(4):
        direction = np.exp(2j * np.pi * rng.random((count, 1)))
        z = z + 1j * direction * rng.normal(0, 0.08, (count, 1)) * np.sin(
            1.5 * (z / direction).real + rng.uniform(0, 7, (count, 1))
        )
    return scores.as_xy(z)


def run_search():
    populations = {
        "bent copies of real outlines": (make_deformed_outlines(100_000, 0), make_deformed_outlines(30, 1)),
        "random blobs": (formlets.synth(100_000, k=12, seed=0), formlets.synth(30, k=12, seed=1)),
    }
    for case_name, (collection, queries) in populations.items():
        queries = formlets.read(queries)
        with tempfile.TemporaryDirectory() as directory:
            build_seconds = measure_seconds(
                formlets.index, collection, path := f"{directory}/index.zarr", rounds=1
            )
            stored = formlets.open(path).load()
            single_queries = [queries[row : row + 1] for row in range(len(queries))]
            times = [
                [measure_seconds(formlets.search, index, query, rounds=1) for index in (stored, path)]
                for query in single_queries
            ]
            match_sets = [set(formlets.search(stored, query)["match"]) for query in single_queries]
        query_index = formlets.index(queries)
        records = [
            (index["signature"].values, index["descriptors"].values) for index in (query_index, stored)
        ]
        rows = np.flatnonzero(stored["message"].values == "")
        recalls = []
        for row, matches in enumerate(match_sets):
            exhaustive = compute_pair_distances(*records, np.c_[np.full(len(rows), row), rows])
            recalls.append(len(matches & set(stored["name"].values[rows[np.argsort(exhaustive)[:10]]])) / 10)
        in_memory, on_disk = 1e3 * np.median(times, axis=0)
        print(
            f"| 100,000 {case_name} | {build_seconds:.0f} s | {in_memory:.0f} ms | {on_disk:.0f} ms | "
            f"{np.mean(recalls):.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    common.run_selected_benchmarks(run_accuracy, run_speed, run_search)
