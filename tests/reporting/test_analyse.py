"""The `analyse` command and its output directory of tables, figures and a report."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
from PIL import Image

import formlets
from formlets.reporting import analysis_stores

pytestmark = pytest.mark.slow

Y, X = np.indices((60, 200)) + 0.5
ANALYSE_COMMAND = (
    "analyse",
    "plate",
    "--labels",
    "layout.csv",
    "-o",
    "plate/results",
    "--permutations",
    99,
)


def draw_well(path, bump, rng):
    """Save a label image of four ovals with a bump of height `bump`. The border cuts the last oval."""
    labels = np.zeros(X.shape, np.uint8)
    for number, centre in enumerate((28, 83, 138, 195), 1):
        z = X - centre + 1j * (30 - Y)
        angle = np.angle(z)
        radius = 16 * (
            1
            + rng.normal(0.22, 0.02) * np.cos(2 * angle)
            + 0.12 * np.cos(3 * angle)
            + 0.06 * np.sin(4 * angle)
        )
        labels[np.abs(z) < radius * rng.uniform(0.9, 1.1) + bump * np.exp(-((angle - 1.6) ** 2) / 0.1)] = (
            number
        )
    Image.fromarray(labels).save(path)


@pytest.fixture(scope="module")
def finished_analysis(tmp_path_factory):
    """The directory of an analysed plate, and the result of `analyse`."""
    directory = tmp_path_factory.mktemp("study")
    (directory / "plate").mkdir()
    rng = np.random.default_rng(0)
    rows = [(f"w{well}.png", ("=drug", "Vehicle")[well % 2], well**2 / 7) for well in range(14)]
    for source, treatment, _ in rows:
        draw_well(directory / "plate" / source, 7 * (treatment == "=drug"), rng)
    pandas.DataFrame(rows, columns=["source", "treatment", "hours"]).to_csv(
        directory / "layout.csv", index=False
    )
    with contextlib.chdir(directory):
        return directory, formlets.analyse(
            "plate", "plate/results", by="treatment", labels="layout.csv", permutations=99
        )


@pytest.fixture
def results_directory(finished_analysis, cli):
    shutil.copytree(finished_analysis[0], ".", dirs_exist_ok=True)
    return Path("plate/results")


def test_analyse_writes_findings_tables_figures_and_methods(finished_analysis):
    directory, (findings, report, summary) = finished_analysis
    results = directory / "plate/results"
    assert findings[0].startswith("Shape differs with treatment") and "each image once" in findings[0]
    assert (results / "findings.txt").read_text("utf-8").splitlines() == findings
    assert summary["left_out"] == {"shapes that an image's border cuts": 14}
    page = (directory / report).read_text("utf-8")
    assert "=drug against Vehicle: the outline moves outwards at the top" in page
    assert "hours was not tested" in page

    expected = formlets.model.compare(results / "model.zarr", formula="treatment", permutations=99)
    anova = pandas.read_csv(results / "tables/anova-treatment.csv")
    np.testing.assert_allclose(anova[["r_squared", "p"]].T, expected[["r_squared", "p"]].to_dataarray())
    assert set(pandas.read_csv(results / "tables/groups-treatment.csv")["group"]) == {"'=drug", "Vehicle"}
    assert len(pandas.read_csv(results / "tables/measurements.csv")) == 56
    assert len(pandas.read_csv(results / "tables/scores.csv")) == 42
    assert pandas.read_csv(results / "tables/checks.csv").value_counts("status")["left out"] == 14
    assert {"means-treatment.svg", "morphospace-treatment.svg", "stack.svg"} < {
        path.name for path in results.glob("figures/*")
    }
    methods = (results / "methods.txt").read_text("utf-8")
    assert "99 permutations" in methods and "Goodall, C. R." in methods and "Bookstein" not in methods
    predicted = formlets.predict(results / "classifier-treatment.zarr", directory / "plate/w1.png")[
        "predicted"
    ]
    assert set(predicted.iloc[:3]) == {"Vehicle"}


def test_second_analysis_reuses_model_and_replaces_outputs(results_directory, cli, monkeypatch):
    monkeypatch.setattr(analysis_stores, "fit_model", None)
    monkeypatch.setattr(analysis_stores, "classify", None)
    (results_directory / "tables/mine.csv").write_text("mine")
    status, output, messages = cli(
        *ANALYSE_COMMAND, "--by", "treatment", "hours", "--figure-format", "pdf", "--json"
    )
    assert status == 0, messages
    assert json.loads(output)["findings"][1].startswith("Shape shows no clear difference with hours")
    assert {path.suffix for path in results_directory.glob("figures/*")} == {".pdf"}
    assert (results_directory / "figures/regression-hours.pdf").read_bytes().startswith(b"%PDF")
    assert (results_directory / "tables/mine.csv").read_text() == "mine"
    assert not (results_directory / "tables/anova-treatment.csv").exists()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("--by", "treatmnet"), "no label 'treatmnet'"),
        (("--by", "treatment", "--reference", "placebo"), "must be one of =drug, Vehicle"),
        (("--reference", "Vehicle"), "needs --by"),
        (("--by", "treatment", "--reflect"), "--overwrite"),
        (("--largest",), "--overwrite"),
        (("-o", "report.csv"), "must be a local directory"),
    ],
)
def test_invalid_options_leave_report_unchanged(results_directory, cli, arguments, expected_message):
    before = (results_directory / "report.html").read_bytes()
    status, _, messages = cli(*ANALYSE_COMMAND, *arguments)
    assert status != 0 and expected_message in messages
    assert (results_directory / "report.html").read_bytes() == before


def test_output_directory_with_user_tables_is_rejected(cli):
    Path("out/tables").mkdir(parents=True)
    assert "exists and was not written by an analysis" in cli("analyse", formlets.sample(), "-o", "out")[2]


def test_analyse_unlabelled_landmarks_reports_allometry(rng, tmp_path):
    sizes = rng.uniform(1, 3, (12, 1, 1))
    landmarks = np.tile([(0.0, 0), (4, 3), (4, 0), (0, 2), (1, 5)], (12, 1, 1)) + rng.normal(
        0, 0.02, (12, 5, 2)
    )
    landmarks[:, 4, 1] += sizes.ravel()
    findings, report, _ = formlets.analyse(landmarks * sizes, tmp_path, landmarks=True, permutations=99)
    assert findings[0].startswith("Shape differs with size (allometry)")
    assert "12 landmark configurations" in report.read_text("utf-8")
    assert not (tmp_path / "tables/measurements.csv").exists()
