"""Find shape clusters without labels, by k-means on principal components."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray

from formlets.alignment.correspondence import load_sample
from formlets.classification.base_classifiers import SIGNATURE_STD_FLOOR
from formlets.classification.ensemble import Views
from formlets.classification.views import Arrays, as_views, learn_views, map_views
from formlets.core.errors import FormletsError, ignore_warnings
from formlets.core.groupby import compute_group_means
from formlets.core.options import ModelOptions
from formlets.core.shapes import LANDMARKS, OUTLINE, Shapes
from formlets.engine.chunks import OutputSpecs
from formlets.engine.executor import Executor
from formlets.kernels.geometry.rings import Rings
from formlets.kernels.geometry.self_intersections import smooth_until_simple
from formlets.measurement.signatures import SIGNATURE_SECONDS

_COMPONENTS = 32
_VIEW_WEIGHTS = {"signature": 2 / 3, "points": 1 / 3}
"""Each view's fraction of the variance. The signature separates shape types; the points keep means sharp."""


@dataclass(frozen=True)
class ClusterSpace:
    """The principal components of all views together."""

    centre: np.ndarray
    projection: np.ndarray

    @classmethod
    def fit(cls, views: Views) -> ClusterSpace:
        scales = []
        for name, values in views.items():
            spreads = values.std(axis=0)
            scale = spreads + SIGNATURE_STD_FLOOR if name == "signature" else np.ones(len(spreads))
            scales.append(scale * (np.linalg.norm(spreads / scale) + 1e-9) / np.sqrt(_VIEW_WEIGHTS[name]))
        rows = np.hstack([*views.values()])
        standard = (rows - rows.mean(axis=0)) / np.concatenate(scales)
        axes = np.linalg.eigh(standard.T @ standard)[1][:, : -_COMPONENTS - 1 : -1]
        return cls(rows.mean(axis=0), axes / np.concatenate(scales)[:, None])

    def transform(self, views: Views) -> np.ndarray:
        return (np.hstack([*views.values()]) - self.centre) @ self.projection


def find_shape_clusters(
    executor: Executor,
    table: xarray.Dataset,
    count: int,
    matching: ModelOptions,
    has_explicit_roles: bool,
    seed: int,
) -> xarray.Dataset:
    """Cluster shapes. Return the clusters, and each shape's `group` (1 is largest), `distance` and `scores`.

    For a very large table, the clusters are fitted to an evenly spaced sample.
    """
    sample = load_sample(executor, table)
    template, arrays = learn_views(executor, sample, matching, has_explicit_roles)
    is_usable = arrays["message"] == ""
    views = as_views(arrays, uses_size=False, rows=is_usable)
    space = ClusterSpace.fit(views)
    scores = space.transform(views)
    centres = _fit_kmeans(scores, count, seed)
    assign = functools.partial(_assign_clusters, space, centres)
    outputs: OutputSpecs = {
        "group": ({}, int),
        "distance": ({}, float),
        "scores": ({"component": scores.shape[1]}, np.float32),
    }
    if sample.sizes["shape"] == table.sizes["shape"]:
        slabs = [assign(arrays) | {"message": arrays["message"]}]
    else:
        seconds = template.seconds_per_shape + SIGNATURE_SECONDS
        results = map_views(executor, table, template, assign, outputs, "Grouping", seconds)
        slabs = [values | {"message": rows.columns["message"]} for rows, values in results]
    variables = {
        name: (("shape", *outputs.get(name, [()])[0]), np.concatenate([slab[name] for slab in slabs]))
        for name in slabs[0]
    }
    clusters = _find_nearest_centres(scores, centres)[0]
    offsets = np.linalg.norm(scores - centres[clusters], axis=1)
    typical = [np.where(clusters == cluster, offsets, np.inf).argmin() for cluster in range(count)]
    result = table.drop_vars("geometry").assign(variables)
    result = result.assign(
        count=("mode", np.bincount(result["group"].values, minlength=count + 1)[1:]),
        mean=(("mode", "point", "xy"), compute_group_means(views["points"], clusters).reshape(count, -1, 2)),
        typical=("mode", sample["name"].values[is_usable][typical]),
        typical_points=(("mode", "point", "xy"), views["points"][typical].reshape(count, -1, 2)),
        **build_dendrogram(centres, [str(cluster + 1) for cluster in range(count)]),
    )
    result = result.assign_coords(mode=np.arange(1, count + 1), xy=np.array(["x", "y"], object))
    return result.assign_attrs(landmarks=int(template.options.landmarks))


def build_cluster_means(groups: xarray.Dataset) -> Shapes:
    """Return each cluster's mean shape, named by its number. A self-intersecting outline is smoothed."""
    are_landmarks = groups.attrs["landmarks"]
    means = [mean if are_landmarks else smooth_until_simple(mean) for mean in groups["mean"].values]
    names = [f"mode {cluster}" for cluster in groups["mode"].values]
    roles = LANDMARKS if are_landmarks else OUTLINE
    return Shapes.build(Rings.from_arrays(means), roles=roles, name=names, id=names)


def build_dendrogram(centres: np.ndarray, names: Sequence[str], prefix: str = "") -> dict[str, Any]:
    """Build the average-linkage tree of `centres`, as a SciPy linkage matrix and in Newick format."""
    from scipy.cluster.hierarchy import linkage

    merges = linkage(centres, "average", optimal_ordering=True)
    # Newick requires quotes around a name with special characters, and escapes a quote by doubling it.
    trees = [
        name if re.fullmatch(r"[A-Za-z0-9.-]+", name) else "'" + name.replace("'", "''") + "'"
        for name in names
    ]
    heights = [0.0] * len(names)
    for *pair, distance, _ in merges:
        branches = (f"{trees[int(child)]}:{distance / 2 - heights[int(child)]:.6g}" for child in pair)
        trees.append(f"({','.join(branches)})")
        heights.append(distance / 2)
    return {
        f"{prefix}linkage": ((f"{prefix}merge", "merge_column"), merges),
        f"{prefix}newick": ((), np.array(trees[-1] + ";", object)),
    }


def _fit_kmeans(scores: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return the cluster centres in descending order of size."""
    from sklearn.cluster import KMeans

    # Sort first, so that the clusters do not depend on the input order.
    order = np.argsort(np.linalg.norm(scores, axis=1), kind="stable")
    if (distinct := len(np.unique(scores.round(3), axis=0))) < count:
        raise FormletsError(f"`n` asks for {count:,} groups, but only {distinct:,} usable shapes differ.")
    with ignore_warnings("sklearn"):
        fitted = KMeans(count, n_init=10, tol=0, random_state=seed).fit(scores[order])
    return fitted.cluster_centers_[np.argsort(-np.bincount(fitted.labels_), kind="stable")]


def _find_nearest_centres(scores: np.ndarray, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each row's nearest centre, and its distance."""
    from scipy.spatial.distance import cdist

    squares = cdist(scores, centres, "sqeuclidean")
    return squares.argmin(axis=1), np.sqrt(squares.min(axis=1))


def _assign_clusters(space: ClusterSpace, centres: np.ndarray, arrays: Arrays) -> Arrays:
    scores = space.transform(as_views(arrays, uses_size=False))
    clusters, distances = _find_nearest_centres(scores, centres)
    groups = np.where(np.isnan(scores[:, 0]), 0, clusters + 1)
    return {"group": groups, "distance": distances, "scores": scores.astype(np.float32)}
