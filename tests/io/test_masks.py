"""Masks and label images."""

import struct
import zlib

import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageOps, PngImagePlugin
from scipy import ndimage
from skimage import measure

import formlets
from formlets import FormletsError
from formlets.core.options import ReadOptions
from formlets.io.images import tiff
from formlets.kernels.geometry.contours import rasterise_rings, trace_contours
from reference import compute_areas

BLOCK = np.pad(np.ones((10, 10), np.uint8), ((3, 7), (5, 5)))
DISC = np.hypot(*np.mgrid[-40:40, -50:50]) < 30
LZW_LAYOUTS = {
    "strips": ((50, 70), np.uint8, {"rowsperstrip": 16}),
    "predictor": ((50, 70), np.uint16, {"predictor": True, "rowsperstrip": 16}),
    "big_endian": ((50, 70), np.uint32, {"predictor": True, "byteorder": ">"}),
    "tiles": ((50, 70), np.int64, {"tile": (32, 48)}),
    "floats": ((50, 70), np.float32, {}),
    "bits": ((50, 70), bool, {"rowsperstrip": 16}),
    "colours": ((50, 70, 3), np.uint16, {"photometric": "rgb", "predictor": True}),
    "planar": ((3, 50, 70), np.uint8, {"photometric": "rgb", "planarconfig": "separate", "rowsperstrip": 16}),
    "volume": ((5, 50, 70), np.uint8, {"volumetric": True, "tile": (2, 32, 32)}),
}


@pytest.fixture
def reader(tmp_path):
    def read_image(image, name="in.png", saving=None, **options):
        if name.endswith("tif"):
            tifffile.imwrite(tmp_path / name, image, **saving or {})
        else:
            (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
                tmp_path / name, **saving or {}
            )
        return formlets.read(tmp_path / name, **options)

    return read_image


@given(
    arrays(
        np.int32,
        st.tuples(st.integers(1, 9), st.integers(1, 9)),
        elements=st.integers(0, 2),
        fill=st.nothing(),
    )
)
def test_contours_match_skimage_and_rasterise_back(labels):
    rings, ids, signed = trace_contours(labels)
    assert set(ids) == set(labels.ravel()) - {0}
    for label in set(ids):
        label_rings = list(rings.take(np.flatnonzero(ids == label)))
        theirs = measure.find_contours(np.pad(labels == label, 1), 0.5, fully_connected="high")
        assert shapely.MultiLineString([shapely.LinearRing(ring).coords for ring in label_rings]).equals(
            shapely.MultiLineString([line[:, ::-1] - 0.5 for line in theirs])
        )
        np.testing.assert_array_equal(rasterise_rings(label_rings, labels.shape), labels == label)
        assert (signed[ids == label] > 0).sum() == ndimage.label(labels == label, np.ones((3, 3)))[1]


@pytest.mark.parametrize("name", ["in.png", "in.gif", "in.bmp", "in.tif"])
@pytest.mark.parametrize(
    "image",
    [BLOCK, BLOCK * 255, 255 - BLOCK * 255, BLOCK > 0, np.dstack([BLOCK * 200, BLOCK * 0, BLOCK * 9])],
    ids=range(5),
)
def test_mask_is_read_in_any_polarity_and_format(reader, image, name):
    shapes = reader(image, name)
    assert (shapes.names, compute_areas(shapes), shapes[0].y_down, shapes[0].flags) == (
        ["in"],
        [99.5],
        True,
        "",
    )
    assert shapes.polygons()[0].bounds == (5, 3, 15, 13)


def test_border_object_is_flagged_cut(reader):
    shapes = reader(BLOCK[3:, 5:])
    assert (shapes[0].flags, shapes.polygons()[0].bounds) == ("cut", (0, 0, 10, 10))


def test_island_inside_hole_is_separate_object(reader):
    ring = ndimage.binary_erosion(DISC, iterations=8) ^ DISC ^ ndimage.binary_erosion(DISC, iterations=20)
    assert [shape.holes for shape in reader(ring)] == [[False, True], [False]]


def test_small_objects_are_counted_and_components_are_8_connected(reader):
    image = np.pad(np.kron(np.eye(2, dtype=np.uint8), np.ones((10, 10), np.uint8)), 4)
    image[1, 20:22], image[8, 8] = 1, 0
    shapes = reader(image)
    assert (len(shapes), shapes.left_out, shapes[0].holes) == (1, {"specks": 1}, [False, True])
    assert len(reader(image, min_area=0)) == 2
    assert reader(image, min_area=3)[0].holes == [False]


@pytest.mark.parametrize(
    ("name", "kind"),
    [("in.png", np.uint16), ("in.tif", np.uint16), ("in.tif", np.int64), ("in.tif", np.float32)],
)
def test_touching_labels_keep_their_ids(reader, name, kind):
    labels = BLOCK.astype(kind) * 3
    labels[3:13, 10:15], labels[16:19, 2:6], labels[0, 0] = 700, 700, 700
    shapes = reader(labels, name, {"compression": "lzw"} if name.endswith("tif") else {})
    assert (shapes.names, compute_areas(shapes)) == (["3", "700"], [49.5, 61])
    assert "specks" in shapes["700"].flags


def test_palette_indices_and_colours_are_labels(reader):
    labels = BLOCK * 3
    labels[3:13, 10:15] = 200
    image = Image.fromarray(labels)
    image.putpalette([0, 0, 0, *[255, 0, 0] * 199, 0, 128, 255])
    assert reader(image).names == ["3", "200"]
    assert reader(image.convert("RGB")).names == ["#0080ff", "#ff0000"]


@pytest.mark.parametrize("name", ["in.png", "in.jpg", "in.gif"])
def test_antialiased_edges_are_traced_at_subpixel_accuracy(reader, name):
    fine = np.hypot(*np.mgrid[-320:320, -400:400] + 0.5) < 243
    soft = ndimage.gaussian_filter(fine.reshape(80, 8, 100, 8).mean(axis=(1, 3)), 0.7)
    [shape] = reader(np.rint(255 * soft).astype(np.uint8), name)
    assert np.abs(np.hypot(*(shape.rings[0] - (50, 40)).T) - 243 / 8).max() < 0.15


def test_alpha_is_used_unless_uniform(reader):
    white, opaque = np.full((*BLOCK.shape, 3), 255, np.uint8), np.full(BLOCK.shape, 255, np.uint8)
    assert (
        compute_areas(reader(np.dstack([white, BLOCK * 255])))
        == compute_areas(reader(np.dstack([white * BLOCK[..., None], opaque])))
        == [99.5]
    )


def test_ambiguous_images_require_options(reader, rng):
    half = np.repeat([[0, 255]], 10, axis=1).repeat(20, axis=0).astype(np.uint8)
    with pytest.raises(FormletsError, match="foreground="):
        reader(half)
    assert reader(half, foreground="dark").polygons()[0].bounds == (0, 0, 10, 20)
    photo = np.clip(100 + 60 * DISC + 8 * rng.normal(size=DISC.shape), 0, 255).astype(np.uint8)
    photo[0, :2] = 0, 255
    with pytest.raises(FormletsError, match="threshold"):
        reader(rng.integers(0, 256, DISC.shape, np.uint8))
    assert compute_areas(reader(photo, threshold=130)) == pytest.approx([DISC.sum()], rel=0.02)
    with pytest.raises(FormletsError, match=r"in\.png is blank"):
        reader(BLOCK * 0)


def test_each_stack_page_is_traced(reader, tmp_path):
    stack = np.array([BLOCK, BLOCK * 0, BLOCK * 7, BLOCK, BLOCK.T])
    shapes = reader(
        stack, "in.tif", {"imagej": True, "resolution": (4, 4), "metadata": {"unit": "um", "axes": "ZYX"}}
    )
    assert shapes.names == ["page1/1", "page3/7", "page4/1", "page5/1"]
    assert (shapes[1].labels, shapes.left_out) == (
        {"page": 3, "z": 2, "pixel_size": "0.25 µm"},
        {"blank pages": 1},
    )
    (tmp_path / "in.tif").write_bytes((tmp_path / "in.tif").read_bytes()[:-400])
    with pytest.raises(FormletsError, match="truncated"):
        formlets.read(tmp_path / "in.tif")


def test_pixel_limit_is_checked_from_header(tmp_path):
    Image.fromarray(BLOCK).save(path := tmp_path / "in.png")
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", 100_000, 100_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(FormletsError, match="100,000 × 100,000 pixels; the limit"):
        formlets.read(path)


def test_black_on_grey_image_is_mask(reader):
    shapes = reader(240 - BLOCK * 240)
    assert (shapes.names, compute_areas(shapes)) == (["in"], [99.5])


@pytest.mark.parametrize("name", ["in.png", "in.gif"])
def test_palette_background_may_have_any_index(reader, name):
    indices = np.where(BLOCK, 0, 2).astype(np.uint8)
    indices[3:13, 10:15] = 1
    image = Image.fromarray(indices)
    image.putpalette([255, 0, 0, 0, 0, 255, 255, 255, 255])
    assert compute_areas(reader(image, name)) == [49.5, 49.5]


@pytest.mark.slow
def test_batched_stack_reading_parses_pages_in_linear_time(reader, monkeypatch):
    stack = np.array([np.roll(BLOCK, i % 3, axis=1) for i in range(160)])
    expected, init_calls, original_init = reader(stack, "in.tif"), [], tifffile.TiffPage.__init__

    def count_page_init(page, *arguments, **options):
        init_calls.append(1)
        original_init(page, *arguments, **options)

    monkeypatch.setattr("formlets.io.reading.batches._BATCH_BYTES", 1)
    monkeypatch.setattr(tifffile.TiffPage, "__init__", count_page_init)
    batched = reader(stack, "in.tif", workers=1)
    assert (batched.names, batched.polygons()) == (expected.names, expected.polygons())
    assert len(init_calls) < 3 * len(stack)


def test_exported_mask_survives_rgb_conversion(reader, tmp_path):
    formlets.convert({"box": shapely.box(5, 3, 15, 13)}, tmp_path / "own.png", y_axis="down")
    with Image.open(tmp_path / "own.png") as image:
        (notes := PngImagePlugin.PngInfo()).add_text("formlets", image.info["formlets"])
        shapes = reader(image.convert("RGB"), saving={"pnginfo": notes})
    assert (shapes.names, shapes.polygons()[0].bounds) == (["box"], (5, 3, 15, 13))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("drawing", ["rods", "diagonals", "dots", "rings"])
def test_thin_labels_keep_their_ids(reader, drawing, dtype):
    patches = {"rods": np.ones((1, 12)), "diagonals": np.eye(12), "dots": np.ones((1, 1))}
    patch = np.pad(patches.get(drawing, 1 - np.pad(np.ones((8, 8)), 1)), 1)
    labels = np.kron(np.arange(1, 101).reshape(10, 10), patch).astype(dtype)
    assert reader(labels, "in.tif").names == [str(i) for i in range(1, 101)]


def test_ramp_like_labels_require_mask_option(reader):
    labels = np.pad(np.tile(np.arange(1, 61, dtype=np.uint8), (20, 1)), 3)
    with pytest.raises(FormletsError, match='mask="labels"'):
        reader(labels)
    assert len(reader(labels, mask="labels")) == 60


def test_dense_and_64_bit_labels_are_read(reader, rng):
    tissue = np.kron(rng.permutation(np.arange(1, 65)).reshape(8, 8), np.ones((6, 6), int))
    assert len(reader(tissue.astype(np.uint16))) == 64
    ids = np.array([5, 2**32 + 5, 2**63 + 1], np.uint64)
    assert reader(np.hstack([BLOCK * each for each in ids]), "in.tif").names == [*map(str, ids.tolist())]


def test_label_interpretation_is_shared_across_frame_files(tmp_path):
    for number, labels in enumerate([(1, 1), (2, 3), (255, 0)]):
        Image.fromarray(np.hstack([BLOCK * np.uint8(label) for label in labels])).save(
            tmp_path / f"t{number}.png"
        )
    Image.fromarray(np.hstack([BLOCK, BLOCK]) * 255).save(tmp_path / "mask.png")
    assert formlets.read(tmp_path).names == ["mask/1", "mask/2", "t0/1", "t1/2", "t1/3", "t2/255"]


def test_stack_pages_share_foreground_polarity(reader):
    swollen = np.ones_like(BLOCK)
    swollen[0, 0] = 0
    assert compute_areas(reader(np.array([BLOCK, BLOCK, swollen, BLOCK, BLOCK]) * 255, "in.tif"))[2] > 390


def test_label_page_in_binary_stack_requires_mask_option(reader):
    stack = np.array([BLOCK] * 200)
    stack[1, 3:8] *= 2
    with pytest.raises(FormletsError, match=r'page2.*mask="labels"'):
        reader(stack, "in.tif")


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["in.png", "in.tif"])
def test_exif_orientation_is_applied(reader, name, orientation):
    mask = np.pad(np.tril(np.ones((8, 12), np.uint8)), ((2, 5), (3, 9))) * 255
    tagged = Image.fromarray(mask)
    tagged.getexif()[274] = orientation
    saving = {"exif": tagged.getexif()} if name == "in.png" else {"extratags": [(274, "H", 1, orientation)]}
    expected = reader(np.asarray(ImageOps.exif_transpose(tagged)), "upright.png").polygons()[0]
    assert reader(mask, name, saving).polygons()[0].equals(expected)


@pytest.mark.parametrize("image", [BLOCK * 255, BLOCK > 0], ids=["bytes", "bits"])
def test_miniswhite_tiff_is_inverted(reader, image):
    assert compute_areas(reader(image, "in.tif", {"photometric": "miniswhite"}, foreground="dark")) == [99.5]


def test_fill_holes_absorbs_nested_objects(reader):
    target = ndimage.binary_erosion(DISC, iterations=2) ^ DISC ^ ndimage.binary_erosion(DISC, iterations=20)
    for image in (target, target * np.uint8(7)):
        [filled] = reader(image, fill_holes=True).polygons()
        assert filled.equals(reader(DISC).polygons()[0])


@pytest.mark.parametrize(
    ("rows", "columns", "flags"),
    [
        ((11, 70), (21, 80), ""),
        ((11, 72), (20, 81), ""),
        ((25, 71), (20, 81), "cut"),
        ((11, 80), (0, 100), "cut"),
    ],
)
def test_tightly_cropped_object_is_not_flagged_cut(reader, rows, columns, flags):
    assert reader(DISC[slice(*rows), slice(*columns)], foreground="light")[0].flags == flags


def test_decode_preserves_many_pinholes(rng):
    leaf = np.hypot(*np.mgrid[-200:200, -300:300] / [[[190]], [[290]]]) < 1
    leaf[::9, ::9] = False
    shapes = formlets.read(leaf, mask="binary")
    [decoded] = formlets.decode(formlets.encode(shapes, k=4, method="fast"))
    assert decoded.is_valid
    assert len(decoded.interiors) == sum(shapes.holes) > 1000


@pytest.mark.parametrize("name", LZW_LAYOUTS)
def test_lzw_pages_are_decoded_exactly(name, tmp_path, rng):
    shape, dtype, layout = LZW_LAYOUTS[name]
    expected = rng.integers(0, 2 if dtype is bool else 2**40, shape).astype(dtype)
    tifffile.imwrite(tmp_path / "in.tif", expected, compression="lzw", **layout)
    with tiff.open_file(str(tmp_path / "in.tif"), ReadOptions()) as file:
        planes = [file.load(plane).values for plane in file.list_planes()]
    # tifffile stores bits with 0 as white, which the reader inverts.
    expected = ~expected if dtype is bool else expected
    np.testing.assert_array_equal(np.squeeze(planes), expected, strict=True)
