"""xarray operations on a run either give correct results or raise an error."""

import itertools

import numpy as np
import pytest
import shapely
import xarray
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from sklearn.preprocessing import LabelEncoder

import formlets
from formlets import FormletsError, PointModel, Shape, Shapes
from formlets.core import packing, spool
from reference import L_SHAPE

OPTIONS = {"method": "fast", "k": 4, "workers": 1}


def make_population(animals, count):
    """Return shapes, some with a hole, a pinhole or a second part. Every call uses the same names."""
    shapes = []
    for i, xy in enumerate(animals[:count, ::4]):
        body = shapely.Polygon(xy).convex_hull
        parts = [body - body.centroid.buffer(40 * (i % 3 == 1) + (i % 3 == 2), 3)]
        parts += [shapely.box(900, 0, 1100, 150)] * (i % 4 == 3)
        labels = {"dose": [1, 10, 3][i % 3], "kind": "ab"[i % 2]}
        shapes.append(Shape.of_polygons(f"s{i}", parts, labels=labels, y_down=i == 2))
    return shapes


@pytest.fixture(scope="module")
def shapes(animals):
    return make_population(animals, 6)


@pytest.fixture(scope="module")
def other_shapes(animals):
    return make_population(animals[10:], 4)


@pytest.fixture(scope="module")
def store(shapes, tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "run.zarr"
    formlets.encode(shapes, path, **OPTIONS)
    return path


@pytest.fixture(scope="module")
def run(shapes):
    return formlets.encode(shapes, **OPTIONS)


@pytest.fixture(scope="module")
def other_run(other_shapes):
    return formlets.encode(other_shapes, **OPTIONS)


def test_results_have_one_row_per_shape_indexed_by_name(shapes, run):
    model = PointModel(modes=2).fit(run)
    sweep = formlets.sweep(shapes, vary={"k": [1, 2]}, method="fast")
    for table in (
        formlets.read(shapes).to_xarray(),
        run,
        sweep,
        formlets.stats(run),
        model.transform(run),
        model.dataset_,
    ):
        assert table["name"].values.tolist() == [shape.name for shape in shapes]
        row = table.sel(name="s1")
        assert (row["dose"].item(), row["id"].item(), row["source"].item()) == (10, "s1", "")
    assert formlets.read(shapes).to_pandas().loc["s1", "dose"] == 10


@pytest.mark.slow
def test_labels_and_errors_count_each_shape_once(shapes, run):
    cells = formlets.read(formlets.sample("cells"))
    assert len(cells.labels["line"]) == len(cells) == 650 < len(cells.rings)
    main_ring_run = formlets.encode(
        [Shape("", shape.rings[:1], y_down=shape.y_down) for shape in shapes], **OPTIONS
    )
    np.testing.assert_array_equal(run["error"], main_ring_run["error"])
    assert LabelEncoder().fit_transform(run["kind"]).tolist() == [0, 1] * 3


def test_stats_of_concatenated_runs_with_duplicate_names(shapes, other_shapes, run, other_run):
    joined = formlets.stats(xarray.concat([run, other_run], "outline"))
    np.testing.assert_allclose(
        joined["area"], shapely.area(formlets.read([*shapes, *other_shapes]).polygons())
    )


@pytest.mark.slow
def test_stats_are_independent_of_how_store_is_opened(shapes, store):
    perimeter = shapely.length(formlets.read(shapes).polygons()).mean()
    for run in (
        store,
        formlets.open(store),
        formlets.open(store, chunks={}),
        xarray.open_zarr(store, consolidated=False),
    ):
        assert formlets.stats(run)["perimeter_mean"] == pytest.approx(perimeter)


@pytest.mark.parametrize("kind", ["run", "stats", "model", "sweep"])
def test_netcdf_round_trip(shapes, run, store, tmp_path, kind):
    result = {
        "run": lambda: formlets.open(store),
        "stats": lambda: formlets.stats(run, by="dose"),
        "model": lambda: PointModel(modes=2).fit(run).dataset_,
        "sweep": lambda: formlets.sweep(shapes, vary={"k": [1, 2]}, method="fast"),
    }[kind]()
    result.to_netcdf(tmp_path / "saved.nc")
    saved = xarray.load_dataset(tmp_path / "saved.nc", decode_timedelta=False)
    assert formlets.info(saved) == formlets.info(result)
    if kind == "run":
        assert formlets.decode(saved) == formlets.decode(run)


def test_assigned_labels_propagate_to_analyses(run):
    edited = run.assign(kind=("outline", list("xxxyyy")), batch=("outline", [2, 1] * 3))
    assert formlets.stats(edited, by="kind")["group"].values.tolist() == ["x", "y"]
    assert PointModel(modes=2).fit(edited).compare("batch", permutations=9)["group"].values.tolist() == [1, 2]
    assert formlets.read(edited)["s4"].labels == {"dose": 10, "kind": "y", "batch": 2}


def test_masked_rows_count_as_failures(run):
    masked = run.where(run["dose"] > 1)
    with pytest.warns(formlets.FormletsWarning, match="masked"):
        assert [polygon.is_empty for polygon in formlets.decode(masked)] == [True, False, False] * 2
    assert formlets.stats(masked).attrs["left_out"] == {"failed": 2}
    with pytest.warns(formlets.FormletsWarning, match="2 shapes could not be used"):
        assert PointModel(modes=2).fit(masked).dataset_.sizes["shape"] == 4


def test_slicing_formlets_truncates_hole_codes(run):
    assert formlets.decode(run.isel(formlet=slice(2))) == formlets.decode(run, k=2)
    assert formlets.decode(run.transpose()) == formlets.decode(run)


@pytest.mark.parametrize(
    ("change", "use", "expected_message"),
    [
        (lambda run: run.drop_vars("further_rings"), formlets.decode, "further_rings"),
        (lambda run: run.drop_vars("geometry"), formlets.stats, "geometry"),
        (lambda run: run.drop_vars("y_down"), PointModel().fit, "y_down"),
        (lambda run: run.isel(formlet=[1, 2]), formlets.decode, "formlet"),
        (lambda run: run.isel(xy=[1, 0]), formlets.decode, "xy"),
        (lambda run: run.isel(formlet=slice(2)), formlets.stats, "codes were truncated"),
        (lambda run: run.where(run["gain"] > 0), formlets.decode, "dimensions"),
        (lambda run: run.assign(gain=run["gain"].where(run["formlet"] != 2)), formlets.decode, "damaged"),
        (lambda run: xarray.concat([run, run], "copy"), formlets.decode, "dimensions"),
        (lambda run: run.isel(outline=[]), formlets.decode, "no shapes"),
        (lambda run: run.assign(geometry=run["geometry"].str[:40]), formlets.read, "damaged"),
        (formlets.stats, PointModel().fit, "geometry"),
    ],
)
def test_inconsistent_dataset_is_rejected(run, change, use, expected_message):
    with pytest.raises(FormletsError, match=expected_message):
        use(change(run))


def test_decode_rejects_mixed_bases(shapes, run):
    spline = formlets.encode(shapes, basis="spline", **OPTIONS)
    joined = xarray.concat([run, spline], "outline")
    with pytest.raises(FormletsError, match="gabor, spline"):
        formlets.decode(joined)
    assert formlets.decode(joined.isel(outline=slice(6, None))) == formlets.decode(spline)


def test_duplicate_names_get_suffix_on_export(run, tmp_path):
    formlets.decode(run.isel(outline=[0, 0]), tmp_path / "out.csv")
    assert formlets.read(tmp_path / "out.csv").names == ["s0", "s0#2"]


@pytest.mark.slow
def test_dataset_of_replaced_store_is_rejected(shapes, other_shapes, tmp_path):
    formlets.encode(shapes, tmp_path / "run.zarr", **OPTIONS)
    stale = formlets.open(tmp_path / "run.zarr")
    formlets.encode(other_shapes, tmp_path / "run.zarr", overwrite=True, **OPTIONS)
    with pytest.raises(FormletsError, match="Open it again"):
        formlets.decode(stale)


def test_pinholes_are_stored_without_encoding(encoded_ring_counts):
    pinholes = [shapely.box(x, y, x + 1, y + 1) for x, y in itertools.product(range(20, 80, 6), repeat=2)]
    leaf = shapely.Point(50, 50).buffer(50) - shapely.union_all(pinholes)
    [decoded] = formlets.decode(formlets.encode([leaf], **OPTIONS))
    assert encoded_ring_counts == [1]
    assert shapely.union_all([shapely.Polygon(hole) for hole in decoded.interiors]).equals(
        shapely.union_all(pinholes)
    )


@given(st.integers(0, 2**32))
def test_packing_and_spooling_round_trip(seed):
    rng = np.random.default_rng(seed)
    shapes = []
    for i in range(rng.integers(1, 6)):
        rings = [rng.normal(size=(count, 2)) for count in rng.integers(0, 5, rng.integers(1, 4))]
        roles = rng.choice(["outline", "curve", "landmarks"], len(rings)).tolist()
        holes = [role == "outline" and rng.random() < 0.5 for role in roles]
        guessed = [rng.random(len(ring)) < 0.5 for ring in rings]
        shapes.append(Shape(str(i), rings, holes, roles, {"n": i, "t": "x" * i}, guessed=guessed))
    table = Shapes.of(shapes)
    spooled = spool.deserialize_shapes(*spool.serialize_shapes(table))
    for restored in (packing.decode_geometry(packing.encode_geometry(table)), spooled):
        for name in ("ring_bounds", "holes", "roles", "guessed_mask"):
            np.testing.assert_array_equal(getattr(restored, name), getattr(table, name))
        assert [ring.tolist() for ring in restored.rings] == [ring.tolist() for ring in table.rings]
    assert [shape.labels for shape in spooled] == [shape.labels for shape in shapes]


def test_spilled_spool_matches_in_memory_spool(shapes, tmp_path, monkeypatch):
    blocks = [formlets.read([shape]) for shape in (*shapes, Shape("plain", [L_SHAPE]))]
    in_memory = Shapes.concat(spool.Spool(blocks))
    monkeypatch.setattr(spool, "_MAX_BUFFERED_POINTS", 1)
    with spool.Spool(blocks, tmp_path) as spilled:
        xarray.testing.assert_identical(Shapes.concat(spilled).to_xarray(), in_memory.to_xarray())
    assert np.isnan(in_memory.labels["dose"][-1])


STEPS = st.lists(
    st.tuples(
        st.sampled_from(["isel", "sortby", "where", "concat", "assign", "zarr", "open"]),
        st.integers(0, 2**32),
    ),
    min_size=1,
    max_size=5,
)


@pytest.mark.slow
@settings(max_examples=40, phases=[Phase.explicit, Phase.generate])
@example(
    start="store",
    steps=[("isel", 1235), ("zarr", 234302), ("isel", 169), ("isel", 2_266_298_404), ("where", 638644)],
)
@example(start="store", steps=[("zarr", 0), ("open", 0), ("where", 0)])
@given(start=st.sampled_from(["memory", "store", "chunks"]), steps=STEPS)
def test_xarray_operation_sequences_match_fresh_encoding(
    shapes, other_shapes, run, other_run, store, tmp_path_factory, start, steps
):
    dataset = run if start == "memory" else formlets.open(store, chunks={} if start == "chunks" else None)
    # The expected result applies the same operations to a list of (shape, dose) pairs.
    rows = [(shape, shape.labels["dose"]) for shape in shapes]
    is_opened_by_xarray = False
    for step, seed in steps:
        rng = np.random.default_rng(seed)
        selected = range(len(rows))
        if step == "isel":
            selected = rng.integers(len(rows), size=rng.integers(1, 8))
            dataset = dataset.isel(outline=selected)
        elif step == "sortby":
            selected = np.argsort(dataset["error"].values, kind="stable")
            dataset = dataset.sortby(dataset["error"].compute())
        elif step == "where":
            min_dose = rows[rng.integers(len(rows))][1]
            selected = [row for row, (_, dose) in enumerate(rows) if dose >= min_dose]
            if is_opened_by_xarray:
                # xarray.open_zarr gives text the dtype StringDType, which xarray's `where` cannot mask.
                texts = [name for name, variable in dataset.items() if variable.dtype.kind == "T"]
                dataset = dataset.assign({name: dataset[name].astype(object) for name in texts})
            dataset = dataset.where(dataset["dose"].compute() >= min_dose, drop=True)
        elif step == "concat":
            # xarray concatenates only datasets that agree in their indexes and in using Dask for strings.
            other = other_run if "name" in dataset.xindexes else other_run.drop_indexes("name")
            dataset = xarray.concat([dataset, other.chunk() if dataset["gain"].chunks else other], "outline")
            rows += [(shape, shape.labels["dose"]) for shape in other_shapes]
            continue
        elif step == "assign":
            doses = rng.integers(1, 4, len(rows))
            dataset = dataset.assign(dose=("outline", doses))
            rows = [(shape, dose) for (shape, _), dose in zip(rows, doses.tolist(), strict=True)]
        else:
            path = tmp_path_factory.mktemp("copy") / "copy.zarr"
            dataset.compute().drop_encoding().to_zarr(path, consolidated=False)
            dataset = formlets.open(path) if step == "open" else xarray.open_zarr(path, consolidated=False)
            is_opened_by_xarray = step == "zarr"
        rows = [rows[row] for row in selected]

    shape_list = [Shape(**vars(shape) | {"labels": {"dose": dose}}) for shape, dose in rows]
    expected_run = formlets.encode(shape_list, **OPTIONS)
    assert formlets.decode(dataset) == formlets.decode(expected_run)
    ours, theirs = (formlets.stats(table, by="dose") for table in (dataset, expected_run))
    for name in ("group", "area", "perimeter_mean", "error_mean", "scale_mean", "location_histogram"):
        np.testing.assert_allclose(ours[name], theirs[name])
    if len({id(shape) for shape, _ in rows}) > 2:
        ours, theirs = (PointModel(modes=2, points=32).fit(table).dataset_ for table in (dataset, shape_list))
        np.testing.assert_allclose(ours["scores"], theirs["scores"], atol=1e-9)
        np.testing.assert_array_equal(ours["dose"], theirs["dose"])
