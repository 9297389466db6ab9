"""Behaviour and error messages without the optional dependencies."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image

import formlets
from formlets.core.errors import FormatError, FormletsError, require_extra

ROOT = Path(__file__).parents[1]
OPTIONAL_LIBRARIES = ["anndata", "h5py", "pymatreader", "aiohttp", "s3fs"]


def run_without_extras(directory, script):
    """Return the stdout of `script` in a new process that cannot import the optional libraries."""
    preamble = f"import sys\nsys.modules.update(dict.fromkeys({OPTIONAL_LIBRARIES}))\n"
    environment = os.environ | {"PYTHONPATH": str(Path(formlets.__file__).parents[1])}
    process = subprocess.run(
        [sys.executable, "-c", preamble + script],
        cwd=directory,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.fixture
def mask():
    pixels = np.zeros((40, 60), np.uint8)
    pixels[10:30, 10:40] = 255
    return pixels


@pytest.mark.slow
def test_common_formats_need_no_extras(tmp_path, mask):
    (tmp_path / "masks").mkdir()
    for compression in (None, "zlib", "lzw", "packbits"):
        tifffile.imwrite(tmp_path / f"masks/{compression}.tif", mask, compression=compression)
    for suffix in ("png", "jpg"):
        Image.fromarray(mask).save(tmp_path / f"masks/{suffix}.{suffix}")
    script = """
import formlets
for name in ("out.csv", "out.tps", "out.svg", "out.zip"):
    formlets.convert("masks", name)
    print(formlets.read(name).usable.sum())
formlets.measure("masks", "out.xlsx")
"""
    assert run_without_extras(tmp_path, script).split() == ["6"] * 4
    assert (tmp_path / "out.xlsx").exists()


@pytest.mark.slow
def test_rare_tiff_encodings_need_no_extras(tmp_path, mask):
    rare_encodings = {
        "jpeg": (mask, {"compression": "jpeg"}),
        "float_predictor": (mask.astype(np.float32), {"compression": "lzw", "predictor": True}),
        "twelve_bits": (mask.astype(np.uint16), {"bitspersample": 12}),
    }
    for name, (pixels, layout) in rare_encodings.items():
        tifffile.imwrite(tmp_path / f"{name}.tif", pixels, **layout)
    Image.fromarray(mask > 0).save(tmp_path / "fax.tif", compression="group4")
    tifffile.imwrite(tmp_path / "damaged.tif", mask, compression="lzw")
    os.truncate(tmp_path / "damaged.tif", (tmp_path / "damaged.tif").stat().st_size - 30)
    script = f"""
import formlets
for name in {[*rare_encodings, "fax"]}:
    print(formlets.read([name + ".tif", "damaged.tif"], mask="binary").usable.tolist())
"""
    assert run_without_extras(tmp_path, script).splitlines() == ["[True, False]"] * 4


def test_imagecodecs_is_a_required_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert any(requirement.startswith("imagecodecs") for requirement in project["dependencies"])
    assert "tiff" in project["optional-dependencies"]


@pytest.mark.parametrize("library", ["h5py", "pymatreader"])
def test_matlab_7_3_requires_hdf5_extra(library, cli, monkeypatch, mask):
    with h5py.File("new.mat", "w", userblock_size=512) as file:
        file["leaf"] = np.eye(2)
    with Path("new.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    Image.fromarray(mask).save("mask.png")
    monkeypatch.setitem(sys.modules, library, None)
    status, _, messages = cli("convert", "mask.png", "new.mat", "-o", "out.csv")
    assert status == 1 and not Path("out.csv").exists()
    assert "new.mat" in messages and f"needs {library}" in messages and 'pip install ".[hdf5]"' in messages


@pytest.mark.parametrize("library", ["h5py", "anndata"])
def test_missing_h5ad_library_is_reported_before_reading_input(library, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    Path("damaged.png").write_bytes(b"not an image")
    status, _, messages = cli("measure", "damaged.png", "-o", "out.h5ad")
    assert status == 1
    assert f"out.h5ad needs {library}" in messages and 'pip install ".[hdf5]"' in messages


@pytest.mark.parametrize(
    ("protocol", "extra", "library"), [("https", "http", "aiohttp"), ("s3", "s3", "s3fs")]
)
def test_url_error_names_required_extra(protocol, extra, library, monkeypatch):
    import fsspec

    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.setattr(fsspec, "url_to_fs", lambda *_, **__: pytest.fail("No host may be called."))
    with pytest.raises(FormletsError, match=rf'plate\.zarr.* needs {library}.*pip install "\.\[{extra}\]"'):
        formlets.read(f"{protocol}://example.invalid/plate.zarr")


def test_broken_library_is_distinguished_from_missing_library(tmp_path, monkeypatch):
    (tmp_path / "broken_library.py").write_text("raise ImportError('built for\\nanother NumPy.')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(FormletsError, match=r"does not load \(built for another NumPy\)") as caught:
        require_extra("hdf5", "broken_library", "Reading leaves.mat")
    assert not isinstance(caught.value, FormatError)


def test_manual_lists_every_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    page = (ROOT / "docs/installing.md").read_text("utf-8")
    assert [extra for extra in project["optional-dependencies"] if f"`{extra}`" not in page] == []
