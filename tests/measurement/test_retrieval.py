"""Distances between shapes, indexes, and searches."""

import pickle
from pathlib import Path

import numpy as np
import pandas
import pytest
import shapely
import xarray
from distributed import Client

import formlets
from formlets import FormletsError, OptionError, Shape
from formlets.measurement import distance_matrix as matrix
from formlets.storage import records
from reference import L_SHAPE, as_xy, as_z
from synthetic_shapes import make_paws, make_random_poses


@pytest.fixture(scope="module")
def distances(animals):
    return formlets.distances(animals).values


@pytest.mark.slow
def test_distance_is_symmetric_and_independent_of_other_shapes(animals, distances, rng):
    assert np.array_equal(distances, distances.T)
    assert not distances.diagonal().any()
    rows = rng.permutation(99)[:7]
    assert np.array_equal(formlets.distances(animals[rows], workers=1), distances[np.ix_(rows, rows)])


def test_distance_is_invariant_to_pose(animals, rng):
    for z in (*as_z(animals[:6]), as_z(L_SHAPE), np.array([0, 2, 2 + 1j, 1j])):
        copies = make_random_poses(rng, 4)(np.array([z, np.roll(z, 3), z[::-1], z.conj()]))
        assert not formlets.distances(as_xy(copies), kind="outlines").any()


def test_distance_increases_with_stretch_and_detects_crack(animals):
    stretched = formlets.distances([animals[3] * (1, factor) for factor in (1, 1.003, 1.03, 1.3)])[0].values
    assert (np.diff(stretched) > 0).all()
    square = shapely.box(0, 0, 10, 10)
    cracked = formlets.distances(
        [square, square - shapely.box(4.9, 3, 5.1, 10), shapely.Point(0, 0).buffer(1)]
    )
    assert 0.1 < cracked[0, 1] < cracked[2, 1]


def test_reranking_follows_manifold(rng):
    """The distance between two parallel chains of points is smaller than the length of either chain."""
    points = np.c_[np.tile(np.arange(30.0), 2), np.repeat([0, 7], 30)] + rng.normal(0, 0.1, (60, 2))
    plain = np.linalg.norm(points[:, None] - points, axis=2).astype(np.float32)
    reranked = matrix.apply_diffusion_reranking(plain)
    assert plain[0, 12] > plain[0, 30]
    assert reranked[0, 12] < reranked[0, 30]
    assert np.array_equal(reranked, reranked.T) and not reranked.diagonal().any()


@pytest.mark.slow
def test_bullseye_score_on_reference_leaves(shared_directory, scores):
    leaves = np.load(shared_directory / "data/leaves.npz")
    distance_matrix = formlets.distances(scores.scrambled(leaves["outlines"])).values
    assert scores.bullseye(distance_matrix, leaves["labels"]) > 0.92
    assert scores.bullseye(matrix.apply_diffusion_reranking(distance_matrix), leaves["labels"]) > 0.96


@pytest.mark.filterwarnings("ignore:1 shape")
def test_distance_outputs_have_nan_for_failed_shape(animals, cli):
    shapes = [
        Shape("=a", [animals[0]]),
        Shape("flat", [L_SHAPE * (1, 0)]),
        *(Shape(n, [animals[i]]) for i, n in ((1, "name"), (2, "c"))),
    ]
    formlets.convert(shapes, "in.zarr")
    expected = formlets.distances("in.zarr", rerank=True)
    assert np.isnan(expected.values).all(axis=1).tolist() == [False, True, False, False]
    for output in ("d.npy", "d.csv", "d.zarr"):
        assert cli("distances", "in.zarr", "-o", output, "--rerank")[0] == 3
    np.testing.assert_array_equal(np.load("d.npy"), expected)
    np.testing.assert_allclose(pandas.read_csv("d.csv", index_col=0), expected, rtol=1e-6)
    assert formlets.open("d.zarr")["distance"].sel(name="c", other_name="=a") == expected[3, 0]
    assert "other settings" in cli("distances", "in.zarr", "-o", "d.zarr")[2]


def test_oversized_distance_matrix_is_rejected():
    with pytest.raises(FormletsError, match=r"2,000,000 shapes need 16,000.0 GB.*formlets search"):
        matrix.require_memory(2_000_000, False)


def test_search_matches_full_distance_matrix(animals, distances):
    hits = formlets.search(animals, n=3)
    others = distances + np.diag(np.full(99, np.inf))
    np.testing.assert_array_equal(hits["distance"].to_numpy().reshape(99, 3), np.sort(others, axis=1)[:, :3])
    assert hits["rank"].tolist()[:4] == [1, 2, 3, 1]
    assert len(formlets.search(animals[:3], animals[3:5], n=10)) == 6
    assert formlets.search(animals[:1]).empty


@pytest.mark.slow
def test_shortlist_has_high_recall(rng):
    index = formlets.index(as_xy(make_paws(rng, 1500)[0]))
    queries = as_xy(make_paws(rng, 6)[0])
    shortlisted, exhaustive = (formlets.search(index, queries, shortlist=count) for count in (None, 1500))
    assert len(shortlisted.merge(exhaustive, on=["query", "match"])) >= 0.95 * len(exhaustive)


def test_stored_index_is_searched_without_source(animals, cli, monkeypatch):
    monkeypatch.setattr(records, "_CHUNK_ROWS", 16)
    np.save("all.npy", animals)
    np.save("two.npy", animals[[5, 70]] * 3)
    assert cli("index", "all.npy", "-o", "index.zarr")[0] == 0
    expected = formlets.search("all.npy", "two.npy")
    Path("all.npy").unlink()
    assert cli("search", "index.zarr", "--query", "two.npy", "-o", "hits.csv")[0] == 0
    hits = pandas.read_csv("hits.csv", dtype={"query": str, "match": str})
    assert list(hits) == ["query", "rank", "match", "distance"]
    assert hits["match"].tolist() == expected["match"].tolist()
    index = pickle.loads(pickle.dumps(formlets.open("index.zarr")))
    assert formlets.search(index.isel(shape=[70, 6, 5]), "two.npy", n=1)["match"].tolist() == ["5", "70"]
    with pytest.raises(OptionError, match="cannot change an index"):
        formlets.search("index.zarr", "two.npy", where="area > 0")


@pytest.mark.parametrize(
    "damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[::-1])]
)
def test_corrupt_index_is_rejected(animals, tmp_path, damage):
    formlets.index(animals[:5], tmp_path / "index.zarr")
    damage(tmp_path / "index.zarr/records/descriptors/c/0/0/0")
    with pytest.raises(FormletsError, match="damaged"):
        formlets.search(tmp_path / "index.zarr", animals[:1])
    with pytest.raises(FormletsError, match="damaged"):
        formlets.info(tmp_path / "index.zarr", verify=True)


def test_index_at_url_can_be_overwritten(animals):
    for rows in (slice(4), slice(4, 9)):
        formlets.index(animals[rows], "memory://indexes/a.zarr", overwrite=True)
        assert formlets.search("memory://indexes/a.zarr", animals[rows][-1:], n=1)["distance"].tolist() == [0]


@pytest.mark.slow
def test_cluster_results_match_local_results(animals, distances):
    shapes = formlets.read(animals[:40]).with_labels({"kind": np.array(["a", "b"] * 20, object)})
    classifier = formlets.classify(shapes[:12], by="kind")
    with Client(
        processes=False,
        n_workers=1,
        threads_per_worker=2,
        host="127.0.0.1",
        protocol="tcp://",
        dashboard_address=None,
    ) as client:
        assert np.array_equal(formlets.distances(shapes, client=client), distances[:40, :40])
        for function, arguments in (
            (formlets.search, ()),
            (formlets.measure, ()),
            (formlets.predict, (classifier,)),
        ):
            pandas.testing.assert_frame_equal(
                function(*arguments, shapes, client=client), function(*arguments, shapes)
            )
        xarray.testing.assert_allclose(formlets.classify(shapes[:12], by="kind", client=client), classifier)
        xarray.testing.assert_allclose(
            formlets.group(shapes, n=3, client=client), formlets.group(shapes, n=3)
        )
