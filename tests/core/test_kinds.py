"""The records of result kinds, and typed summaries."""

import json
import pickle
import subprocess
import sys

import pandas
import pytest
import shapely

import formlets
from formlets.core import kinds, schema
from formlets.core.dataset_summary import FittedSummary, ResultSummary
from formlets.core.summary import ProgressSummary

REFERENCE_FIELDS = ("summary", "figure", "report_sections", "code_export", "state_counts")
ROW_FIELDS = {"shapes": 3, "first_names": ["a"], "flags": {}, "labels": {}, "failed": 0, "failures": []}


@pytest.mark.parametrize("name", kinds.KINDS)
def test_references_resolve_to_callables(name):
    kind = kinds.KINDS[name]
    assert all(callable(kind.resolve(field)) for field in REFERENCE_FIELDS if getattr(kind, field))


@pytest.mark.parametrize("name", kinds.KINDS)
def test_declared_command_exists(name, cli):
    assert cli(*kinds.KINDS[name].command.split(), "--help")[0] == 0


@pytest.mark.parametrize("attributes", [{}, {"kind": "unknown"}, {"kind": ["run"]}])
def test_get_kind_returns_none_for_foreign_attributes(attributes):
    assert kinds.get_kind(attributes) is None


def test_reserved_names_cover_the_schema():
    assert schema.POSE.keys() <= schema.get_reserved_names({"kind": "model"}, "shape")
    assert schema.MEASURES.keys() <= schema.get_reserved_names({"kind": "stats"}, "shape")
    assert schema.WHOLE_SHAPE.keys() <= schema.get_reserved_names({"kind": "run"}, "outline")
    assert schema.WHOLE_SHAPE.keys().isdisjoint(schema.get_reserved_names({"kind": "shapes"}, "outline"))


def test_kinds_module_does_not_import_numpy():
    script = "import sys, formlets.core.kinds; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_summary_behaves_as_dict():
    summary = formlets.info({"tile": shapely.box(0, 0, 4, 3)})
    assert summary.shapes == summary["shapes"] == 1
    assert json.loads(json.dumps(summary)) == summary
    assert list(pandas.DataFrame([summary])) == list(summary)
    unpickled = pickle.loads(pickle.dumps(summary))
    assert (type(unpickled), unpickled) == (type(summary), summary)


def test_absent_optional_field_has_no_key():
    summary = ResultSummary(kind="scores", **ROW_FIELDS, mirrored=None)
    assert summary.mirrored is None
    assert "mirrored" not in summary


def test_union_returns_copy_of_same_type():
    summary = ResultSummary(kind="scores", **ROW_FIELDS)
    merged = summary | {"failed": 1, "p": None}
    assert (type(merged), merged.failed, merged["p"]) == (ResultSummary, 1, None)
    assert summary.failed == 0


@pytest.mark.parametrize(
    ("summary_type", "fields", "expected"),
    [
        (ResultSummary, {"failed": 1}, (2, True)),
        (ResultSummary, {"left_out": {"unusable shapes": 1}}, (3, False)),
        (FittedSummary, {"left_out": {"unusable shapes": 1}}, (3, True)),
        (FittedSummary, {"left_out": {"cut shapes": 1}}, (3, False)),
        (ProgressSummary, {"done": 0, "pending": 3}, (0, False)),
    ],
)
def test_properties_for_exit_status(summary_type, fields, expected):
    summary = summary_type(kind="scores", **ROW_FIELDS | fields)
    assert (summary.usable_count, summary.has_failures) == expected
