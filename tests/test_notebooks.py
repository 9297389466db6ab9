"""The notebooks run, draw figures, and quote the paper's tables correctly."""

import ast
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"
each_notebook = pytest.mark.parametrize(
    "path", sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem
)


def read_notebook_code(path):
    return "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")


@each_notebook
def test_notebook_runs_and_draws_figure(path, tmp_path):
    notebook = nbformat.read(path, 4)
    if path.stem == "4_the_formlet_paper":
        # The paper's methods are slow, so subsample the shapes in the DATA line.
        for cell in notebook.cells:
            cell.source = re.sub(r"(?m)^DATA = (.*)", r"DATA = formlets.read(\1)[::8]", cell.source)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert any(
        "image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    )


@each_notebook
def test_notebook_has_one_data_line_and_no_outputs(path):
    assert len(re.findall(r"^DATA = ", read_notebook_code(path), re.MULTILINE)) == 1
    assert not any(cell.get("outputs") for cell in nbformat.read(path, 4).cells)


@pytest.mark.parametrize(("number", "size"), [(2, 9), (3, 8), (4, 8)])
def test_notebook_tables_match_paper(number, size, shared_directory):
    text = (
        (shared_directory / "papers" / "formlets.txt").read_text("utf-8").partition(f"\nTable {number}:")[2]
    )
    # The caption takes two lines and the heading one. Table 4 has the misprint 45 for 4.5.
    rows = [line.replace(" 45 ", " 4.5 ").split()[1:] for line in text.splitlines()[3 : 3 + size]]
    ours = re.search(
        rf"(?ms)^TABLE_{number} = (\[.*?^\])",
        read_notebook_code(NOTEBOOK_DIRECTORY / "4_the_formlet_paper.ipynb"),
    )
    assert ast.literal_eval(ours[1]) == [list(map(float, row)) for row in rows]
