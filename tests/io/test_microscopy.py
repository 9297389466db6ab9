"""Axes and pixel sizes of hyperstacks, OME-TIFF, OME-Zarr and lazy arrays."""

import functools
import http.server
import json
import threading

import dask.array
import numpy as np
import pytest
import roifile
import shapely
import tifffile
import xarray
import zarr
from PIL import Image

import formlets
from formlets import FormletsError
from formlets.io.images import tracing


def make_cells(*ids):
    """Return a label image with a row of 10 × 10 pixel squares, labelled `ids`."""
    return np.pad(np.kron([ids], np.pad(np.ones((10, 10), np.uint16), 2)), 3).astype(np.uint16)


def make_nuclei(*ids):
    return np.pad(np.kron([ids], np.pad(np.ones((4, 4), np.uint16), 5)), 3).astype(np.uint16)


MOVIE = np.array([[make_cells(10 * t + 2, 10 * t + 3), make_nuclei(7, 8)] for t in range(3)])
"""A label stack with the axes (time, channel, y, x)."""


def get_box_sizes(shapes):
    return {(round(x1 - x0, 9), round(y1 - y0, 9)) for x0, y0, x1, y1 in shapely.bounds(shapes.polygons())}


def get_positions(shapes, *labels):
    return [(*(shape.labels[label] for label in labels), shape.id) for shape in shapes]


HYPERSTACKS = {
    "imagej": {"imagej": True, "resolution": (2, 4), "metadata": {"axes": "TCYX", "unit": "\\u00B5m"}},
    "one header": {
        "imagej": True,
        "truncate": True,
        "resolution": (2, 4),
        "metadata": {"axes": "TCYX", "unit": "micron"},
    },
    "ome": {
        "ome": True,
        "compression": "zlib",
        "metadata": {"axes": "TCYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 250, "PhysicalSizeYUnit": "nm"},
    },
}


@pytest.mark.parametrize("save_options", HYPERSTACKS.values(), ids=HYPERSTACKS)
def test_hyperstack_axes_and_pixel_size_are_read(tmp_path, save_options):
    tifffile.imwrite(path := tmp_path / "in.tif", MOVIE, **save_options)
    shapes = formlets.read(path)
    assert get_positions(shapes, "t", "channel")[3:6] == [(0, 1, "8"), (1, 0, "12"), (1, 0, "13")]
    assert (len(shapes), shapes.names[4], shapes[0].unit) == (12, "t1_c0/12", "µm")
    assert get_box_sizes(formlets.read(path, channel=0)) == {(5, 2.5)}
    assert get_box_sizes(formlets.read(path, channel=0, pixel_size=1)) == {(10, 10)}
    assert get_box_sizes(formlets.read(path, channel=0, pixel_size="2 mm")) == {(20, 20)}
    with pytest.raises(FormletsError, match="no channel 2, only 0, 1"):
        formlets.read(path, channel=2)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(FormletsError, match="truncated"):
        formlets.read(path)


def test_single_label_frames_preserve_ids(tmp_path):
    frames = [make_cells(1, 0), make_cells(1, 1), make_cells(2, 3), make_cells(0, 0), make_cells(255, 0)]
    tifffile.imwrite(tmp_path / "in.tif", np.array(frames), imagej=True, metadata={"axes": "TYX"})
    assert get_positions(formlets.read(tmp_path / "in.tif"), "t") == [
        (0, "1"),
        (1, "1"),
        (2, "2"),
        (2, "3"),
        (4, "255"),
    ]


@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_non_rgb_samples_are_channels(tmp_path, planar):
    planes = np.moveaxis([make_cells(7, 9), make_cells(7, 0)], 0, -1 if planar == "contig" else 0)
    tifffile.imwrite(
        tmp_path / "in.tif", planes, photometric="minisblack", planarconfig=planar, metadata=None
    )
    assert get_positions(formlets.read(tmp_path / "in.tif"), "channel") == [(0, "7"), (0, "9"), (1, "7")]


def test_tiff_pages_and_plate_series_are_read(tmp_path):
    with tifffile.TiffWriter(tmp_path / "pages.tif") as file:
        for page in (make_cells(2), make_cells(3, 4), make_cells(5)):
            file.write(page, metadata=None)
    assert formlets.read(tmp_path / "pages.tif").names == ["page1/2", "page2/3", "page2/4", "page3/5"]
    with tifffile.TiffWriter(path := tmp_path / "plate.ome.tif") as file:
        file.write(make_cells(2))
        file.write(make_cells(3))
    assert get_positions(formlets.read(path), "series") == [(0, "2"), (1, "3")]
    samples = "".join(f'<WellSample><ImageRef ID="Image:{i}"/></WellSample>' for i in (1, 0))
    plate = f'<Plate><Well Row="1" Column="2">{samples}</Well></Plate><Image '
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace("<Image ", plate, 1))
    assert get_positions(formlets.read(path), "well", "field") == [("B3", 1, "2"), ("B3", 0, "3")]


def test_calibrated_shapes_export_in_pixels(tmp_path):
    tifffile.imwrite(
        path := tmp_path / "in.tif", make_cells(2), imagej=True, resolution=(2, 4), metadata={"unit": "um"}
    )
    [original] = formlets.read(path).polygons()
    for name in ("out.roi", "out.json", "out.png"):
        formlets.convert(path, tmp_path / name)
        assert formlets.read(tmp_path / name).polygons()[0].equals(original)
    assert np.ptp(roifile.roiread(tmp_path / "out.roi").coordinates(), axis=0).tolist() == [10, 10]
    written = json.loads((tmp_path / "out.json").read_text())
    assert (written["annotations"][0]["bbox"], written["images"][0]["width"]) == ([5, 5, 10, 10], 20)
    assert np.count_nonzero(Image.open(tmp_path / "out.png")) == 100


def test_stats_reject_mixed_units(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", make_cells(2), imagej=True, resolution=(2, 2), metadata={"unit": "um"}
    )
    tifffile.imwrite(tmp_path / "b.tif", make_cells(2))
    with pytest.raises(FormletsError, match=r"cannot be compared.*'b/2' is in pixels"):
        formlets.stats(formlets.encode(tmp_path, k=1))
    assert (
        float(
            formlets.stats(
                formlets.encode(tmp_path, k=1, pixel_size="2um"),
            )["area_mean"]
        )
        == 4 * 99.5
    )


def write_ome_attributes(group, **attributes):
    group.attrs.update(
        {"ome": {"version": "0.5", **attributes}} if group.metadata.zarr_format == 3 else attributes
    )
    return group


def write_multiscales(group, array, axes, unit="micrometer", **attributes):
    datasets = []
    for level, step in enumerate((1, 2)):
        group.create_array(str(level), data=array[..., ::step, ::step], chunks=(*array.shape[:-2], 16, 16))
        scale = [1] * (array.ndim - 2) + ([0.25 * step, 0.5 * step] if unit else [step, step])
        datasets.append(
            {"path": str(level), "coordinateTransformations": [{"type": "scale", "scale": scale}]}
        )
    axis_metadata = [{"name": name} | ({"unit": unit} if name in "yx" and unit else {}) for name in axes]
    write_ome_attributes(group, multiscales=[{"axes": axis_metadata, "datasets": datasets}], **attributes)


def write_image(group, label_images, axes="yx"):
    write_multiscales(group, np.zeros_like(next(iter(label_images.values()))), axes)
    labels_group = write_ome_attributes(group.create_group("labels"), labels=list(label_images))
    for name, array in label_images.items():
        write_multiscales(labels_group.create_group(name), array, axes, unit="", **{"image-label": {}})


@pytest.fixture(scope="module", params=[2, 3], ids=["0.4", "0.5"])
def plate(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("screen") / "plate.zarr"
    root = zarr.open_group(path, mode="w", zarr_format=request.param)
    write_ome_attributes(root, plate={"wells": [{"path": "A/1"}, {"path": "B/12"}]})
    for number, well_path in enumerate(("A/1", "B/12")):
        well = write_ome_attributes(
            root.create_group(well_path), well={"images": [{"path": "0"}, {"path": "1"}]}
        )
        for field in range(2):
            images = {"cells": make_cells(1, 20 + 10 * number + field), "nuclei": make_nuclei(7, 8)}
            write_image(well.create_group(str(field)), images)
    return path


@pytest.mark.slow
def test_plate_wells_and_fields_become_labels(plate, cli):
    with pytest.raises(FormletsError, match=r"several label images: cells, nuclei.*select"):
        formlets.read(plate)
    for data in (plate, plate.parent):
        shapes = formlets.read(data, select="cells")
        assert get_positions(shapes, "well", "field")[3:6] == [
            ("A1", 1, "21"),
            ("B12", 0, "1"),
            ("B12", 0, "30"),
        ]
        assert (shapes.names[-1], get_box_sizes(shapes), shapes[0].unit) == ("B12/1/31", {(5, 2.5)}, "µm")
    assert get_positions(formlets.read(plate / "B/12", select="cells"), "field")[-1] == (1, "31")
    assert formlets.read(plate / "A/1/0/labels/nuclei").names == ["7", "8"]
    assert len(formlets.read(plate, select="cells", largest=True)) == 4
    for _ in range(2):
        assert cli("encode", plate, "--select", "cells", "-o", "run.zarr", "-k", 1)[0] == 0
    assert "other input" in cli("encode", plate, "--select", "nuclei", "-o", "run.zarr", "-k", 1)[2]


@pytest.mark.slow
def test_plate_is_read_over_http_without_directory_listing(plate):
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def list_directory(self, path):
            self.send_error(404)

        def log_message(self, *_):
            requests.append(self.path)

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=plate.parent)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            shapes = formlets.read(f"http://127.0.0.1:{server.server_port}/plate.zarr", select="cells")
        finally:
            server.shutdown()
    assert shapes.polygons() == formlets.read(plate, select="cells").polygons()
    assert not any("nuclei" in path or "cells/1" in path for path in requests)


def test_parents_option_links_nuclei_to_cells(plate, tmp_path):
    shapes = formlets.read(plate, select="nuclei", parents="cells")
    assert shapes.labels["parent_id"].tolist() == ["1", "20", "1", "21", "1", "30", "1", "31"]
    assert shapes.labels["parent_name"][-1] == "B12/1/31"

    tifffile.imwrite(tmp_path / "movie.tif", MOVIE, **HYPERSTACKS["imagej"])
    shapes = formlets.read(tmp_path / "movie.tif", channel=1, parents=0)
    assert shapes.labels["parent_id"].tolist() == ["2", "3", "12", "13", "22", "23"]

    for number, well in enumerate(("A01", "A02", "B01")):
        cytoplasm = make_cells(5 + number, 0) * (make_nuclei(1, 1) == 0)
        tifffile.imwrite(tmp_path / f"{well}_cells.tif", cytoplasm)
        tifffile.imwrite(tmp_path / f"{well}_nuclei.tif", make_nuclei(2, 3))
    run = formlets.encode(tmp_path / "A*_nuclei.tif", parents=tmp_path / "*_cells.tif", k=1)
    assert run["parent_id"].values.tolist() == ["5", "", "6", ""]
    with pytest.raises(FormletsError, match=r"no file that matches .*B01_nuclei"):
        formlets.read(tmp_path / "*_nuclei.tif", parents=tmp_path / "A*_cells.tif")
    in_memory = formlets.read(make_nuclei(2, 3), mask="labels", parents=make_cells(8, 9))
    assert in_memory.labels["parent_id"].tolist() == ["8", "9"]


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_ome_zarr_time_series_is_read(tmp_path, zarr_format):
    root = zarr.open_group(tmp_path / "in.zarr", mode="w", zarr_format=zarr_format)
    write_image(root, {"cells": np.array([make_cells(1, 0), make_cells(1, 2)])[:, None, None]}, "tczyx")
    shapes = formlets.read(tmp_path / "in.zarr")
    assert (shapes.names, set(shapes.labels)) == (["t0/1", "t1/1", "t1/2"], {"t", "pixel_size"})


def test_large_label_image_is_traced_in_tiles(monkeypatch, rng):
    labels = np.kron(rng.integers(0, 9, (9, 11)) + 9 * (np.arange(11) // 3), np.ones((5, 5), int))
    expected = formlets.read(labels, mask="labels")
    monkeypatch.setattr(tracing, "TILE_SIDE", 16)
    read_sizes = []

    class Watched:
        shape, ndim, dtype = labels.shape, labels.ndim, labels.dtype

        def __getitem__(self, key):
            read_sizes.append(labels[key].size)
            return labels[key]

    tiled = formlets.read(Watched(), mask="labels")[expected.names]
    assert all(map(shapely.equals, tiled.polygons(), expected.polygons(), strict=True))
    assert tiled.columns["flags"].tolist() == expected.columns["flags"].tolist()
    assert max(read_sizes) < labels.size


def test_lazy_arrays_and_singleton_axes_are_accepted():
    computed = []

    def record_block(block):
        computed.append(block.shape)
        return block

    stack = MOVIE[:, 0]
    lazy = dask.array.from_array(stack[None, :, None, :, :, None], (1, 3, 1, -1, -1, 1)).map_blocks(
        record_block, meta=stack
    )
    assert formlets.read(lazy, mask="labels").names == formlets.read(stack, mask="labels").names
    assert len(computed) == 1
    named = (
        xarray.DataArray(MOVIE, dims=("time", "c", "y", "x")).chunk(time=1).transpose("x", "c", "y", "time")
    )
    assert (2, 0, "23") in get_positions(formlets.read(named, mask="labels"), "t", "channel")
