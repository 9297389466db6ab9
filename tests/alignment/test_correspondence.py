"""Point correspondence between outlines."""

import json

import numpy as np
import pandas as pd
import pytest
import shapely

import formlets
from formlets import FormletModel, FormletsError, FormletsWarning, LevelSetModel, PointModel
from reference import as_xy, as_z
from synthetic_shapes import ANGLES, compute_landmark_errors, get_complex_points, make_paws, make_random_poses

pytestmark = pytest.mark.filterwarnings("ignore:.*fit better mirrored")


@pytest.fixture
def posed_paws(rng):
    pose = make_random_poses(rng, 30)
    return tuple(map(pose, make_paws(rng, 30)))


def make_named_outlines(z):
    return {f"s{row:03}": as_xy(points) for row, points in enumerate(z)}


@pytest.mark.slow
def test_finger_tips_correspond(posed_paws):
    z, tips = posed_paws
    elastic, by_arc = (
        compute_landmark_errors(get_complex_points(formlets.correspond(as_xy(z), match=match)), tips)
        for match in ("elastic", "arc")
    )
    assert elastic.max() < 0.08
    assert elastic.mean() < 0.015
    assert elastic.mean() < by_arc.mean() / 5


def test_corresponding_points_lie_on_outline_in_order(animals):
    for ring, points in zip(animals, formlets.correspond(animals)["points"].values, strict=True):
        line = shapely.LinearRing(ring)
        assert shapely.distance(line, shapely.points(points)).max() < 1e-6
        positions = shapely.line_locate_point(line, shapely.points(points), normalized=True)
        steps = (np.roll(positions, -1) - positions + 0.5) % 1 - 0.5
        assert abs(steps.sum()) == pytest.approx(1)
        assert (steps * steps.sum() >= -1e-9).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [PointModel, FormletModel, LevelSetModel])
def test_stored_model_matches_new_shapes_independently(posed_paws, tmp_path, kind):
    xy = as_xy(posed_paws[0])
    model = kind(modes=3).fit(xy[:24])
    model.save(tmp_path / "model.zarr")
    loaded = kind.load(tmp_path / "model.zarr")
    np.testing.assert_allclose(loaded.transform(xy[:24]), model.dataset_["scores"], atol=1e-5)
    np.testing.assert_allclose(loaded.transform(xy[29:]), model.transform(xy[24:])[-1:], atol=1e-5)


def test_similar_shapes_align_in_mixed_population(rng, animals):
    copies = animals[np.repeat(np.arange(0, 99, 9), 5)] @ (np.eye(2) + 0.03 * rng.normal(size=(55, 2, 2)))
    aligned = as_z(formlets.align(as_xy(make_random_poses(rng, 55)(as_z(copies))))["aligned"].values)
    kinds = aligned.reshape(11, 5, -1)
    assert np.linalg.norm(kinds - kinds.mean(axis=1, keepdims=True), axis=2).max() < 0.12


@pytest.mark.parametrize("match", ["elastic", "arc"])
@pytest.mark.parametrize("angle", [0, 2, -1.5])
def test_mean_follows_majority_orientation(rng, match, angle):
    z = make_paws(rng, 20)[0] * np.exp(1j * (angle + rng.normal(0, 0.1, (20, 1))))
    z[:5] *= np.exp(2j * np.pi * rng.random((5, 1)))
    assert np.abs(formlets.align(as_xy(z), match=match)["angle"][5:]).max() < 0.45


@pytest.mark.parametrize("match", ["elastic", "arc"])
def test_orientation_keep_distinguishes_inverted_shapes(rng, match):
    egg = (1 + 0.15 * np.cos(3 * ANGLES)) * (1.6 * np.cos(ANGLES) + 1j * np.sin(ANGLES))
    z = np.repeat([egg, -egg], [14, 6], axis=0) * np.exp(1j * rng.uniform(-0.4, 0.4, (20, 1)))
    z.real *= rng.uniform(0.95, 1.05, (20, 1))
    constrained, free = (formlets.align(as_xy(z), match=match, orientation=each) for each in ("keep", "free"))
    assert np.degrees(np.abs(constrained["angle"])).max() < 55
    assert constrained["distance"][14:].min() > 2 * free["distance"].max()


def test_discs_preserve_input_angle(rng):
    discs = rng.uniform(1, 2, (6, 1)) * np.exp(1j * (ANGLES + rng.uniform(0, 6, (6, 1))))
    points = get_complex_points(formlets.correspond(as_xy(discs)))
    assert np.abs(np.angle(points / points[0])).max() < 0.1


def test_mirror_images_are_reported_and_minority_is_reflected(rng, cli):
    z = make_paws(rng, 30)[0]
    # All fingers curl the same way.
    z = make_random_poses(rng, 30)(z * np.exp(0.5j * np.abs(z)))
    z[[3, 8, 20]] = z[[3, 8, 20]].conj()
    with pytest.warns(FormletsWarning, match="3 shapes would clearly fit better mirrored: s003, s008.* s020"):
        formlets.align(make_named_outlines(z))
    assert np.flatnonzero(formlets.align(make_named_outlines(z), reflect=True)["mirrored"]).tolist() == [
        3,
        8,
        20,
    ]
    formlets.convert(make_named_outlines(z), "paws.csv")
    summary = json.loads(cli("model", "fit", "paws.csv", "-o", "model.zarr", "--json")[1])
    assert summary["fits_mirrored"] == {"shapes": 3, "first_names": ["s003", "s008", "s020"]}


def make_stars(rng, count):
    """Return stars with five nearly equal arms, which only anchors can distinguish."""
    radii = 1 + 0.4 * np.cos(5 * ANGLES) + 0.05 * np.cos(2 * ANGLES + rng.uniform(0, 7, (count, 1)))
    return make_random_poses(rng, count)(radii * np.exp(1j * ANGLES))


@pytest.mark.parametrize("columns", [[0], [0, 144], [216, 0, 100]], ids=str)
def test_anchors_correspond_exactly(rng, columns):
    z = make_stars(rng, 16)
    assert (
        compute_landmark_errors(
            get_complex_points(formlets.correspond(make_named_outlines(z))), z[:, :1]
        ).max()
        > 1
    )
    points = get_complex_points(
        formlets.correspond(make_named_outlines(z), anchors=make_named_outlines(z[:, columns]))
    )
    assert compute_landmark_errors(points, z[:, columns]).max() < 1e-6
    assert compute_landmark_errors(points, z[:, ::72]).max() < 0.05


def test_anchor_file_applies_to_stored_model(rng, cli):
    z = make_stars(rng, 12)
    formlets.convert(make_named_outlines(z), "stars.csv")
    rows = [
        (name, *point) for name, points in make_named_outlines(z[:, [0, 144]]).items() for point in points
    ]
    pd.DataFrame(rows, columns=["name", "x", "y"]).to_csv("anchors.csv", index=False)
    assert cli("model", "fit", "stars.csv", "--anchors", "anchors.csv", "-o", "model.zarr")[0] == 0
    projected = formlets.model.project("model.zarr", "stars.csv", anchors="anchors.csv")
    np.testing.assert_allclose(projected["scores"], formlets.open("model.zarr")["scores"], atol=1e-5)
    status, _, messages = cli(
        "align", "stars.csv", "--anchors", "anchors.csv", "-o", "anchors.csv", "--overwrite"
    )
    assert status == 1
    assert "anchors.csv" in messages
    assert len(pd.read_csv("anchors.csv")) == 24


def test_invalid_anchors_are_reported(rng):
    z = make_stars(rng, 8)
    anchors = z[:, [0, 72, 216]]
    with pytest.raises(FormletsError, match="'s005' are in a different order along the outline"):
        formlets.align(
            make_named_outlines(z), anchors=make_named_outlines(anchors) | {"s005": as_xy(anchors[5, ::-1])}
        )
    with pytest.raises(FormletsError, match="Anchor 1 of 's002' lies far from its outline"):
        formlets.align(
            make_named_outlines(z), anchors=make_named_outlines(anchors) | {"s002": as_xy(anchors[2] + 900)}
        )
    with pytest.raises(FormletsError, match="cannot be combined with"):
        formlets.align(make_named_outlines(z), anchors=make_named_outlines(anchors), match="arc")
    with pytest.warns(FormletsWarning, match="1 shape had missing anchors: s007"):
        formlets.align(make_named_outlines(z), anchors=make_named_outlines(anchors[:7]))


def make_cell_tracks(rng, tracks, frames):
    """Return tracks of ovals whose blunt end slowly changes sides, which flips an untracked alignment."""
    phases = np.linspace(0, 2 * np.pi, frames)[:, None] + rng.uniform(0, 7, (tracks, 1, 1))
    radii = 1 + 0.1 * np.sin(phases) * np.cos(3 * ANGLES) + 0.08 * np.sin(4 * ANGLES)
    z = radii * (1.7 * np.cos(ANGLES) + 1j * np.sin(ANGLES)) * np.exp(0.1j * phases)
    return (z + 10 * np.arange(tracks)[:, None, None]).reshape(tracks * frames, -1)


def test_tracked_frames_align_to_previous_frame(rng):
    z = make_cell_tracks(rng, 3, 40)
    labels = pd.DataFrame(
        {
            "name": [*make_named_outlines(z)],
            "Track ID": np.repeat([7, 8, 9], 40),
            "frame": np.tile(np.arange(40), 3),
        }
    )
    shuffled = {name: make_named_outlines(z)[name] for name in rng.permutation(labels["name"])}

    def compute_max_jump(**options):
        points = get_complex_points(formlets.correspond(shuffled, **options).sortby("name"))
        return np.abs(np.diff(points.reshape(3, 40, -1), axis=1)).max()

    assert compute_max_jump() > 2
    assert compute_max_jump(labels=labels) < 0.12


def test_align_command_writes_aligned_points(posed_paws, cli):
    np.save("paws.npy", as_xy(posed_paws[0]))
    status, output, _ = cli("align", "paws.npy", "-o", "aligned.csv", "--points", 40, "--json")
    assert (status, json.loads(output)["shapes"]) == (0, 30)
    written = pd.read_csv("aligned.csv")[["x", "y"]].to_numpy().reshape(30, 40, 2)
    np.testing.assert_allclose(written, formlets.align("paws.npy", points=40)["aligned"], atol=1e-6)


@pytest.mark.parametrize(
    ("file", "max_median_error"), [("hands/outlines", 0.020), ("hearts", 0.040), ("grapes", 0.028)]
)
def test_correspondence_recovers_reference_landmarks(shared_directory, scores, file, max_median_error):
    data = np.load(shared_directory / f"data/{file}.npz")
    z = as_z(data["outlines"])
    pose = make_random_poses(np.random.default_rng(5), len(z))
    outlines = as_xy(pose(z))
    points = scores.input_points(formlets.align(outlines))
    errors = scores.landmark_errors(points, as_xy(pose(as_z(data["landmarks"]))), outlines)
    assert np.median(errors) < max_median_error
    assert errors.mean(axis=1).max() < 0.6


def test_mean_horse_preserves_orientation_and_perimeter(shared_directory):
    horses = as_z(np.load(shared_directory / "data/horses.npz")["outlines"])
    alignment = formlets.align(as_xy(horses))
    assert np.abs(np.median(alignment["angle"])) < 0.2

    def compute_relative_length(z):
        return np.abs(z - np.roll(z, 1, axis=-1)).sum(axis=-1) / z.std(axis=-1)

    assert (
        compute_relative_length(as_z(alignment["mean"].values))
        > 0.87 * compute_relative_length(as_z(alignment["aligned"].values)).mean()
    )
