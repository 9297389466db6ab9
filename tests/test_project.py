"""The import layers, and the docstrings of the public API."""

import ast
import dataclasses
import graphlib
import importlib
import inspect
import re
from pathlib import Path

import pytest

import formlets
from formlets.core.options import ReadOptions

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "pipeline" / "formlets"
# A module belongs to the longest entry that is a prefix of its name, and imports only from earlier entries.
LAYERS = [
    "_version",
    "core.errors",
    "kernels",
    "core",
    "engine",
    "storage",
    "io",
    "coding",
    "alignment",
    "measurement",
    "model",
    "statistics.linear_model",
    "classification",
    "statistics",
    "model.comparison",
    "model.estimators",
    "generative",
    "figures",
    "reporting",
    "cli",
    "__main__",
]


@pytest.fixture(scope="module")
def imports():
    """The modules of the package that each module imports, without the prefix `formlets.`."""
    paths = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
        if path.name != "__init__.py"
    }
    imports = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom):
                candidates = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
                imports[name] |= {
                    candidate.removeprefix("formlets.")
                    for candidate in candidates
                    if candidate.startswith("formlets.")
                } & paths.keys()
    return imports


def get_layer_index(module):
    return LAYERS.index(max((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), key=len))


@pytest.mark.slow
def test_modules_import_only_from_lower_layers(imports):
    violations = [
        f"{module} imports {imported}"
        for module in imports
        for imported in sorted(imports[module])
        if get_layer_index(imported) > get_layer_index(module)
    ]
    assert violations == []


def test_imports_have_no_cycle(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


@pytest.mark.parametrize("package", ["model", "figures"])
def test_documented_subpackages_are_importable(package):
    module = importlib.import_module(f"formlets.{package}")
    assert module is getattr(formlets, package)
    assert all(inspect.isfunction(getattr(module, name)) for name in module.__all__)


def list_public_objects():
    objects = [getattr(formlets, name) for name in formlets.__all__]
    objects += [
        getattr(module, name) for module in (formlets.model, formlets.figures) for name in module.__all__
    ]
    for owner in (formlets.PointModel, formlets.FormletModel, formlets.Warp):
        objects += [
            member
            for name, member in inspect.getmembers(owner, inspect.isroutine)
            if not name.startswith("_")
        ]
    return {
        item
        for item in objects
        if callable(item)
        and item.__module__.startswith("formlets")
        and not (isinstance(item, type) and issubclass(item, Exception))
        # scikit-learn generates these.
        and not item.__qualname__.startswith("RequestMethod")
    }


@pytest.mark.parametrize(
    "item",
    sorted(list_public_objects(), key=lambda item: item.__qualname__),
    ids=lambda item: item.__qualname__,
)
def test_docstring_lists_every_parameter_and_has_example(item):
    text = inspect.getdoc(item)
    assert "Examples\n--------\n>>> " in text
    listed = {
        name
        for line in re.findall(r"^([*\w, ]+?)(?: : .*)?$", text, re.MULTILINE)
        for name in line.split(", ")
    }
    for name, parameter in inspect.signature(item).parameters.items():
        assert name == "self" or str(parameter).partition(":")[0] in listed
    if "options" in inspect.signature(item).parameters:
        assert all(f"- {option.name} : " in text for option in dataclasses.fields(ReadOptions))
