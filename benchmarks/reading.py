"""Reading large files, compared with scikit-image and pandas.

python benchmarks/reading.py [labels] [plate] [scans] [pinholes] [table] [formats]
"""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
import zarr
from PIL import Image
from scipy import ndimage
from skimage import color, filters, measure

import common
import formlets
from scaling import measure_command


def make_label_image(side, cell=40):
    """Return a label image with one lobed cell in each square tile of side `cell`."""
    rng = np.random.default_rng(0)
    cells = side // cell
    z = (np.add.outer(1j * np.arange(cell), np.arange(cell)) + 0.5 + 0.5j) * 40 / cell - (20 + 20j)
    lobes = rng.integers(2, 7, (cells**2, 1, 1))
    phases = rng.uniform(0, 7, (cells**2, 1, 1))
    masks = np.abs(z) < 15 + 4 * np.cos(lobes * np.angle(z) + phases)
    tiles = masks * np.arange(1, cells**2 + 1)[:, None, None]
    return tiles.reshape(cells, cells, cell, cell).swapaxes(1, 2).reshape(cell * cells, -1).astype(np.uint16)


def trace_with_skimage(path, load=tifffile.imread):
    regions = measure.regionprops(load(path))
    return [
        [line + region.bbox[:2] for line in measure.find_contours(np.pad(region.image, 1), 0.5)]
        for region in regions
    ]


def _print_comparison(ours, theirs, case_name, repeats):
    our_seconds = common.time_call(ours, repeats)[0]
    peer_seconds = common.time_call(theirs, repeats)[0]
    common.print_row(
        case_name, f"{our_seconds:.2f} s", f"{peer_seconds:.2f} s", f"{our_seconds / peer_seconds:.2f}"
    )


def run_labels():
    common.print_heading(
        "A label image", "Labels", "`formlets.read`", "regionprops and find_contours", "Ratio"
    )
    with tempfile.TemporaryDirectory() as directory:
        for side in (1280, 4000):
            tifffile.imwrite(path := f"{directory}/labels.tif", make_label_image(side))
            readers = (functools.partial(read, path) for read in (formlets.read, trace_with_skimage))
            _print_comparison(*readers, f"{(side // 40) ** 2:,} in {side:,}²", 3)
        print(f"\nThe whole command, `formlets info`: {common.time_command('info', path):.1f} s")


def _save_plate(path, image):
    """Save 96 wells of one field each as OME-Zarr 0.5, and return the paths of their arrays."""
    wells = [f"{row}/{column}" for row in "ABCDEFGH" for column in range(1, 13)]
    root = zarr.open_group(
        path, mode="w", attributes={"ome": {"plate": {"wells": [{"path": w} for w in wells]}}}
    )
    multiscales = [{"axes": [{"name": "y"}, {"name": "x"}], "datasets": [{"path": "0"}]}]
    for number, well in enumerate(wells):
        root.create_group(well, attributes={"ome": {"well": {"images": [{"path": "0"}]}}})
        root.create_group(f"{well}/0/labels", attributes={"ome": {"labels": ["cells"]}})
        group = root.create_group(f"{well}/0/labels/cells", attributes={"ome": {"multiscales": multiscales}})
        group.create_array("0", data=np.roll(image, 64 * number, axis=1), chunks=(1024, 1024))
    return [f"{path}/{well}/0/labels/cells/0" for well in wells]


def run_plate():
    columns = ("Stored as", "`formlets.read`", "On one core", "scikit-image", "Gain", "Peak memory of `info`")
    common.print_heading("96 label images of 2,048² pixels with 1,024 cells each", *columns)
    image = make_label_image(2048, cell=64)
    with tempfile.TemporaryDirectory() as directory:
        arrays = _save_plate(f"{directory}/plate.zarr", image)
        Path(directory, "tiff").mkdir()
        files = [f"{directory}/tiff/{number}.tif" for number in range(96)]
        for file, array in zip(files, arrays, strict=True):
            tifffile.imwrite(file, zarr.load(array), compression="zlib")
        for case_name, source, paths, load in (
            ("OME-Zarr", f"{directory}/plate.zarr", arrays, zarr.load),
            ("TIFF files", f"{directory}/tiff", files, tifffile.imread),
        ):
            ours, serial = (
                common.time_call(functools.partial(formlets.read, source, workers=n), 2)[0] for n in (None, 1)
            )
            theirs = sum(
                common.time_call(functools.partial(trace_with_skimage, path, load))[0] for path in paths
            )
            memory = measure_command("info", source)[1]
            common.print_row(
                case_name,
                f"{ours:.1f} s",
                f"{serial:.1f} s",
                f"{theirs:.1f} s",
                f"{theirs / ours:.0f}×",
                f"{memory:.0f} MB",
            )


def run_scans():
    common.print_heading(
        "A colour scan of 64 objects", "Pixels", "`formlets.read`", "Otsu and find_contours", "Ratio"
    )
    rng = np.random.default_rng(0)

    def trace_with_otsu(path):
        grey = color.rgb2gray(np.asarray(Image.open(path)))
        return measure.find_contours(grey, filters.threshold_otsu(grey))

    with tempfile.TemporaryDirectory() as directory:
        for side in (1024, 4096):
            image = np.where(make_label_image(side, side // 8)[..., None], [50, 90, 40], 225)
            Image.fromarray((image + rng.integers(20, size=image.shape)).astype(np.uint8)).save(
                path := f"{directory}/scan.jpg"
            )
            _print_comparison(
                *(functools.partial(read, path) for read in (formlets.read, trace_with_otsu)), f"{side:,}²", 3
            )


def run_pinholes():
    common.print_heading("A leaf with pinholes", "Holes", "Read", "Encode", "Decode")
    rng = np.random.default_rng(0)
    z = np.add.outer(1j * np.arange(-700, 700), np.arange(-700, 700))
    leaf = np.abs(z) < 560 + 90 * np.cos(5 * np.angle(z)) + 12 * np.cos(60 * np.angle(z))
    leaf &= ~ndimage.binary_dilation(rng.random(leaf.shape) < 1e-3)
    reading, shapes = common.time_call(lambda: formlets.read(leaf, mask="binary", largest=True), 2)
    encoding, run = common.time_call(lambda: formlets.encode(shapes), 2)
    decoding = common.time_call(lambda: formlets.decode(run), 2)[0]
    common.print_row(
        f"{shapes.holes.sum():,}", *(f"{seconds:.2f} s" for seconds in (reading, encoding, decoding))
    )


def run_table():
    common.print_heading("A tidy CSV file", "Rows", "`formlets.read`", "`pandas.read_csv`", "Ratio")
    with tempfile.TemporaryDirectory() as directory:
        for count in (3907, 39_063):
            formlets.convert(common.make_outlines(count).round(3), path := f"{directory}/table.csv")
            _print_comparison(
                *(functools.partial(read, path) for read in (formlets.read, pd.read_csv)),
                f"{256 * count:,}",
                2,
            )


def run_formats():
    common.print_heading("Seconds for 200 and for 2,000 outlines of 256 points", "Format", "Write", "Read")
    with tempfile.TemporaryDirectory() as directory:
        for suffix in (".csv", ".parquet", ".npz", ".zarr", ".geojson", ".json", ".tps", ".zip", ".svg", "/"):
            times = []
            for count in (2, 200, 2000):
                data = formlets.read(common.make_outlines(count))
                path = f"{directory}/{count}{suffix}"
                steps = (
                    functools.partial(formlets.convert, data, path),
                    functools.partial(formlets.read, path, workers=1),
                )
                times.append([common.time_call(step)[0] for step in steps])
            common.print_row(
                suffix.replace("/", "PNG masks"),
                *(f"{few:.2f}, {many:.2f}" for few, many in np.transpose(times[1:])),
            )


if __name__ == "__main__":
    common.run_selected_benchmarks(
        run_labels,
        run_plate,
        run_scans,
        run_pinholes,
        run_table,
        run_formats,
    )
