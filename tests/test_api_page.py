"""Consistency of docs/api.md with the docstrings."""

import runpy
from pathlib import Path

import pytest

import formlets

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture(scope="module")
def page():
    return runpy.run_path(str(DOCS / "build_api.py"))["build_page"]()


def test_api_page_is_up_to_date(page):
    # Comparing outside the assertion avoids pytest's slow diff of two long strings.
    is_current = (DOCS / "api.md").read_text("utf-8") == page
    assert is_current, "docs/api.md is out of date. Rebuild it with: python docs/build_api.py"


def test_api_page_lists_every_public_name(page):
    modules = {"formlets": formlets, "formlets.model": formlets.model, "formlets.figures": formlets.figures}
    for prefix, module in modules.items():
        for name in module.__all__:
            if callable(getattr(module, name)):
                assert f"\n### `{prefix}.{name}`\n" in page


def test_api_page_documents_shared_members_once(page):
    assert page.count(".inverse_transform`\n") == 1
    assert page.count("\n- `min_area` (float, optional)") == 1
