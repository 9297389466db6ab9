"""Configuration shared by tests and doctests: collection order and the doctests' working directory."""

import pytest

_FIRST_FILES = (
    # While one process compiles the codec, another compiles the kernels that these files need without it.
    "test_compilation.py",
    "test_correspondence.py",
    "test_encode.py",
    "test_retrieval.py",
    "test_measure.py",
    # A slow file that started last would keep one process busy after the others had finished.
    "test_cli.py",
    "test_cluster.py",
    "test_overwrite.py",
    "test_manual.py",
    "test_notebooks.py",
    "test_report.py",
    "test_analyse.py",
    "test_locate.py",
    "test_classification.py",
    "test_models.py",
    "test_generative.py",
    "test_gpu.py",
    "test_slurm.py",
    "demo.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark doctests as slow, and sort the files so that `make test` keeps all its processes busy."""
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.add_marker(pytest.mark.slow)
    ranks = {name: rank for rank, name in enumerate(_FIRST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


@pytest.fixture(autouse=True)
def _doctest_directory(request):
    """Run each doctest in a temporary directory, since some of them write files."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
