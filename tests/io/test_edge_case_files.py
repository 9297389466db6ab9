"""Reference files for known kinds of misreading. Other tests cover each kind with synthetic input."""

import pytest

import formlets


@pytest.mark.parametrize(
    ("file", "options", "areas"),
    [
        ("oblong_pixels.tif", {}, [1599, 1599]),
        ("binary_ids.parquet", {}, [600, 100, 400]),
        ("collection.json", {}, [600, 100, 400]),
        ("line_break_in_first_note.csv", {}, [600, 600]),
        ("symbols.svg", {}, [6400, 400]),
        ("evenodd.svg", {}, [5400]),
        ("napari_shapes.csv", {}, [600, 628]),
        ("wkb_geometry.parquet", {}, [600, 100]),
        ("opencv_contours.npz", {}, [600]),
        ("short_closed_curve.tps", {}, [600]),
        ("drawn_outline.png", {"fill_holes": True}, [1310]),
    ],
)
def test_edge_case_files_have_expected_areas(shared_directory, file, options, areas):
    polygons = formlets.read(shared_directory / "data/faults" / file, **options).polygons()
    assert [polygon.area for polygon in polygons] == pytest.approx(areas, rel=0.01)


@pytest.mark.parametrize(
    ("file", "ids"),
    [
        ("thin_labels.tif", [str(label) for label in range(1, 101)]),
        ("tracks.tif", ["1", "1", "2", "3", "3", "255"]),
        ("invisible.svg", ["ok", "s1"]),
        ("hidden_by_css.svg", ["ok"]),
    ],
)
def test_edge_case_files_have_expected_ids(shared_directory, file, ids):
    assert formlets.read(shared_directory / "data/faults" / file).columns["id"].tolist() == ids


@pytest.mark.parametrize(("file", "counts"), [("Results.csv", [9] * 4), ("stereomorph.txt", [5])])
def test_edge_case_files_have_expected_landmarks(shared_directory, file, counts):
    shapes = formlets.read(shared_directory / "data/faults" / file)
    assert (shapes.rings.counts.tolist(), set(shapes.roles)) == (counts, {"landmarks"})


@pytest.mark.parametrize(
    ("file", "advice"),
    [("yolo_labels.txt", "source_size"), ("harmonics.txt", "Fourier"), ("studio_tasks.json", "COCO")],
)
def test_unsupported_files_are_rejected_with_advice(shared_directory, file, advice):
    with pytest.raises(formlets.FormletsError, match=advice):
        formlets.read(shared_directory / "data/faults" / file)
