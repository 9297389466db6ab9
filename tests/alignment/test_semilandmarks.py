"""Curves, sliders and missing landmarks."""

import numpy as np
import pandas as pd
import pytest
import shapely

import formlets
from formlets import FormletsError, PointModel
from formlets.alignment.landmark_tables import read_sliders
from formlets.core.options import ReadOptions
from reference import as_xy, as_z
from synthetic_shapes import get_complex_points, make_random_poses


def make_arch(height, positions):
    """Return complex points on a half ellipse from 1 to −1."""
    return np.cos(np.pi * positions) + 1j * height * np.sin(np.pi * positions)


def write_tps(path, landmarks, curves):
    def format_points(z):
        return [f"{point.real:.6f} {point.imag:.6f}" for point in z]

    text = []
    for row, (specimen_landmarks, curve) in enumerate(zip(landmarks, curves, strict=True)):
        text += [f"LM={len(specimen_landmarks)}", *format_points(specimen_landmarks)]
        text += ["CURVES=1", f"POINTS={len(curve)}", *format_points(curve), f"ID=s{row}"]
    path.write_text("\n".join(text))
    return path


@pytest.fixture
def arches(rng, tmp_path):
    """Specimens with the same landmarks and different curves, each digitised with uneven spacing."""
    heights = rng.uniform(0.5, 1.5, (20, 1))
    pose = make_random_poses(rng, 20)
    curves = pose(make_arch(heights, np.linspace(0, 1, 40) ** rng.uniform(0.7, 1.4, (20, 1))))
    landmarks = pose(np.array([1, -1, -0.5 - 1j, 0.7 - 0.8j]))
    return write_tps(tmp_path / "arches.tps", landmarks, curves), heights[:, 0], landmarks, curves


@pytest.mark.parametrize("slide_by", ["bending", "procrustes", "none"])
def test_semilandmarks_stay_on_curves(arches, slide_by):
    path, heights, landmarks, curves = arches
    model = formlets.model.fit(path, slide_by=slide_by, curve_points=12)
    assert isinstance(model, PointModel)
    assert abs(np.corrcoef(model.dataset_["scores"][:, 0], heights)[0, 1]) > 0.99
    points = get_complex_points(formlets.correspond(path, slide_by=slide_by, curve_points=12))
    # The curve's ends are landmarks already.
    assert points.shape == (20, 4 + 10)
    np.testing.assert_allclose(points[:, :4], landmarks, atol=1e-5)
    lines = shapely.linestrings(as_xy(curves))[:, None]
    assert shapely.distance(lines, shapely.points(as_xy(points[:, 4:]))).max() < 0.02


def test_each_sliding_criterion_minimises_its_objective(arches):
    alignments = {by: formlets.align(arches[0], slide_by=by) for by in ("bending", "procrustes", "none")}
    distances = {by: float((each["distance"] ** 2).sum()) for by, each in alignments.items()}
    assert distances["procrustes"] < 0.98 * min(distances["none"], distances["bending"])

    def compute_bending_energy(alignment):
        mean = alignment["mean"].values
        squares = ((mean[:, None] - mean) ** 2).sum(axis=2)
        affine = np.c_[np.ones(len(mean)), mean]
        system = np.block([[squares * np.log(squares + 1e-300), affine], [affine.T, np.zeros((3, 3))]])
        aligned = alignment["aligned"].values
        return np.einsum("spa,pq,sqa->", aligned, np.linalg.inv(system)[:-3, :-3], aligned)

    energies = {by: compute_bending_energy(each) for by, each in alignments.items()}
    assert energies["bending"] < 0.9 * min(energies["none"], energies["procrustes"])


def test_alignment_is_invariant_to_curve_direction(arches, tmp_path):
    path, _, landmarks, curves = arches
    curves[1::3] = curves[1::3, ::-1]
    mixed = formlets.align(write_tps(tmp_path / "mixed.tps", landmarks, curves))
    np.testing.assert_allclose(mixed["distance"], formlets.align(path)["distance"], atol=1e-5)


def test_stored_model_slides_new_specimens_consistently(arches, tmp_path):
    model = formlets.model.fit(arches[0], tmp_path / "model.zarr")
    projected = formlets.model.project(tmp_path / "model.zarr", formlets.read(arches[0])[3:5])
    np.testing.assert_allclose(projected["scores"], model.dataset_["scores"][3:5], atol=1e-8)


def test_missing_curve_is_reported_unless_curves_are_disabled(arches):
    path = arches[0]
    path.write_text(path.read_text() + "\nLM=4\n1 0\n-1 0\n0 -1\n1 -1\nID=bare\n")
    with pytest.raises(FormletsError, match="needs 1 curve, but 'bare' has 0"):
        formlets.align(path)
    assert formlets.align(path, curve_points=0).sizes["point"] == 4


def test_sliders_remove_spacing_variance(rng, cli):
    positions = np.linspace(0, 1, 9) + np.pad(rng.normal(0, 0.01, (15, 7)), [(0, 0), (1, 1)])
    z = np.c_[make_arch(1, positions), np.full(15, -1j)]
    np.save("arches.npy", as_xy(make_random_poses(rng, 15)(z)))
    sliders = np.arange(1, 8)[:, None] + [0, 1, 2]
    pd.DataFrame(sliders, columns=["before", "slide", "after"]).to_csv("sliders.csv", index=False)
    assert cli("model", "fit", "arches.npy", "--sliders", "sliders.csv", "-o", "model.zarr")[0] == 0
    slid = formlets.open("model.zarr")
    assert (
        slid.attrs["total_variance"]
        < PointModel(landmarks=True).fit("arches.npy").dataset_.total_variance / 5
    )
    np.testing.assert_allclose(
        formlets.model.project("model.zarr", "arches.npy")["scores"], slid["scores"], atol=1e-8
    )
    np.testing.assert_allclose(
        PointModel(sliders=sliders).fit("arches.npy").dataset_["scores"], slid["scores"]
    )
    with pytest.raises(FormletsError, match="names landmark 11, but the shapes have 10"):
        formlets.align("arches.npy", sliders=[(9, 10, 11)])


@pytest.mark.parametrize(
    "text",
    [
        "1,2,3\n2,3,4",
        "\ufeffBefore;Slide;After\r\n1;2;3\r\n\r\n2;3;4\r\n",
        '"","before","slide","after"\n"1",1,2,3\n"2",2,3,4\n',
        "My sliders\nslide\tbefore\tafter\n2\t1\t3\n3\t2\t4\n",
        "before slide after\n1 1 2 3\n2 2 3 4\n",
    ],
)
def test_slider_table_formatting_variants(tmp_path, text):
    (tmp_path / "sliders.csv").write_bytes(text.encode())
    assert read_sliders(tmp_path / "sliders.csv", ReadOptions()) == [[1, 2, 3], [2, 3, 4]]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("1,NA,3\n2,3,4", "has the row '1 NA 3'"),
        ("0,1,2\n1,2,3", "must number the landmarks 1, 2, 3"),
        ("1,2\n2,3", "needs three columns"),
        ("1,2,3\n1,2,4", "lists landmark 2 as the slider in two rows"),
    ],
)
def test_invalid_sliders_are_rejected(tmp_path, text, expected_message):
    (tmp_path / "sliders.csv").write_text(text)
    with pytest.raises(FormletsError, match=f"sliders.csv {expected_message}"):
        read_sliders(tmp_path / "sliders.csv", ReadOptions())


def test_cli_imputes_missing_landmarks(rng, cli):
    complete = as_xy(make_arch(1, np.linspace(0, 1.8, 10))) @ (np.eye(2) + 0.1 * rng.normal(size=(20, 2, 2)))
    incomplete = complete.copy()
    incomplete[[2, 5], [3, 7]] = np.nan
    np.save("gappy.npy", incomplete)
    status, _, messages = cli("model", "fit", "gappy.npy", "--landmarks", "-o", "model.zarr")
    assert status == 1
    assert "--impute-missing" in messages
    assert cli("model", "fit", "gappy.npy", "--impute-missing", "-o", "model.zarr")[0] == 0
    assert cli("model", "impute", "model.zarr", "gappy.npy", "-o", "whole.tps")[0] == 0
    np.testing.assert_allclose(np.array(formlets.read("whole.tps")), complete, atol=0.02)


@pytest.mark.parametrize(
    ("slide_by", "total", "variance_ratios"),
    [
        ("none", 0.003876, [0.5839, 0.1947, 0.07314, 0.03999]),
        ("bending", 0.004103, [0.4846, 0.2539, 0.08441, 0.07055]),
        ("procrustes", 0.001221, [0.3838, 0.2076, 0.1218, 0.09595]),
    ],
)
def test_sliding_matches_geomorph(shared_directory, slide_by, total, variance_ratios):
    directory = shared_directory / "data/geomorph"
    path = directory / "hummingbirds.tps"
    options = {"sliders": directory / "hummingbirds_sliders.csv", "slide_by": slide_by}
    model = PointModel(**options).fit(path)
    assert model.dataset_.attrs["total_variance"] == pytest.approx(total, rel=0.01)
    assert model.explained_variance_ratio_[:4] == pytest.approx(variance_ratios, rel=0.02)

    projected = PointModel(tangent=True, **options).fit(path)
    assert projected.dataset_.attrs["total_variance"] == pytest.approx(total, rel=5e-4)
    assert projected.explained_variance_ratio_[:4] == pytest.approx(variance_ratios, rel=5e-4)


def test_reference_trilobites_align_with_curves(shared_directory):
    path = shared_directory / "data/formats/tps/landmarks_and_curves.tps"
    alignment = formlets.align(path, impute_missing=True)
    assert alignment.sizes["point"] >= 12 + 13 + 28 + 18 + 28
    assert np.isfinite(as_z(alignment["aligned"].values)).all()
