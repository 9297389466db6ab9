"""ImageJ, COCO, LabelMe, GeoJSON and SVG, and the reference files of every format."""

import base64
import io
import json
import math

import numpy as np
import pycocotools.mask
import pytest
import roifile
import shapely
from PIL import Image
from roifile import ROI_TYPE, ImagejRoi

import formlets
from conftest import SHARED
from formlets import FormletsError
from formlets.kernels.geometry.contours import rasterise_rings
from reference import L_SHAPE, compute_areas

EXPECTED = SHARED / "data" / "formats" / "expected.json"
REQUIRED_OPTIONS = {
    "geojson/ZAF.geo.json": {"coordinates": "lonlat"},
    "mat/face_landmarks.mat": {"layout": "xyxy"},
}


@pytest.fixture
def reader(tmp_path):
    def read_document(document, name="in.json", **options):
        (tmp_path / name).write_text(document if isinstance(document, str) else json.dumps(document))
        return formlets.read(tmp_path / name, **options)

    return read_document


@pytest.fixture
def svg_reader(reader):
    return lambda body, root="": reader(
        f'<svg xmlns="http://www.w3.org/2000/svg" {root}>{body}</svg>', "in.svg"
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*is truncated")
@pytest.mark.parametrize("name", json.loads(EXPECTED.read_text()) if EXPECTED.exists() else ["none"])
def test_reference_files_match_expected_summary(shared_directory, name):
    expected, path, options = (
        json.loads(EXPECTED.read_text())[name],
        EXPECTED.parent / name,
        REQUIRED_OPTIONS.get(name, {}),
    )
    for option in options:
        with pytest.raises(FormletsError, match=f"{option}="):
            formlets.info(path)
    summary, first = formlets.info(path, **options), formlets.read(path, **options)[0]
    assert (summary["shapes"], summary["kind"]) == (expected["shapes"], expected["kind"])
    assert expected["first_name"] in (None, first.name)
    assert expected["points"] in (None, len(first.rings[0])) or "repaired" in first.flags
    assert ("has one hole" not in expected["note"]) or first.holes == [False, True]
    assert ["truncated" in failure["message"] for failure in summary["failures"]] == [True] * (
        "truncated" in expected["note"]
    )


def test_read_imagej_roi_set(tmp_path):
    def make_box_roi(kind, name):
        return ImagejRoi(roitype=kind, name=name, left=2, top=3, right=12, bottom=7)

    points, line = (ImagejRoi.frompoints(L_SHAPE.astype(int), name=name) for name in ("points", "line"))
    points.roitype, line.roitype = ROI_TYPE.POINT, ROI_TYPE.POLYLINE
    rois = [
        ImagejRoi.frompoints(L_SHAPE + 0.25, name="L"),
        make_box_roi(ROI_TYPE.RECT, "box"),
        make_box_roi(ROI_TYPE.OVAL, "oval"),
    ]
    roifile.roiwrite(tmp_path / "RoiSet.zip", [*rois, points, line])
    shapes = formlets.read(tmp_path / "RoiSet.zip")
    assert (shapes.names, shapes.left_out) == (["L", "box", "oval", "points"], {"open lines": 1})
    assert compute_areas(shapes) == pytest.approx([6, 40, 10 * math.pi, 0], rel=1e-3)
    np.testing.assert_array_equal([shapes[0].rings[0], shapes[3].rings[0]], [L_SHAPE + 0.25, L_SHAPE + 0.5])
    assert formlets.read(tmp_path / "RoiSet.zip", kind="curves").names == ["line"]


def make_coco_document(*segmentations, **fields):
    entries = [
        {"id": i, "image_id": 5, "category_id": 2, "segmentation": s, **fields}
        for i, s in enumerate(segmentations)
    ]
    return {
        "annotations": entries,
        "images": [{"id": 5, "file_name": "a.jpg"}],
        "categories": [{"id": 2, "name": "cat"}],
    }


def test_coco_polygons_are_unioned_without_holes(reader):
    shapes = reader(make_coco_document([[0, 0, 9, 0, 9, 9, 0, 9], [1, 1, 2, 1, 2, 2], [20, 0, 24, 0, 24, 4]]))
    assert (compute_areas(shapes), shapes[0].labels) == (
        [89],
        {"category": "cat", "image": "a.jpg", "category_id": "2", "image_id": "5"},
    )


def test_coco_rle_is_column_major(reader, rng):
    [shape] = reader(make_coco_document({"size": [2, 3], "counts": [1, 2, 3]}, iscrowd=1))
    assert rasterise_rings(shape.rings, (2, 3)).tolist() == [[0, 1, 0], [1, 0, 0]]
    assert "crowd" in shape.flags
    masks = [np.pad(rng.random((6, 9)) < 0.7, pad).repeat(7, 0) for pad in (0, 3, ((9, 0), (9, 0)))]
    packed = [pycocotools.mask.encode(np.asfortranarray(mask, np.uint8)) for mask in masks]
    shapes = reader(
        make_coco_document(*(rle | {"counts": rle["counts"].decode()} for rle in packed)), min_area=0
    )
    for shape, mask in zip(shapes, masks, strict=True):
        np.testing.assert_array_equal(rasterise_rings(shape.rings, mask.shape), mask)
    with pytest.warns(formlets.FormletsWarning, match="do not fill 2 × 3"):
        reader(make_coco_document({"size": [2, 3], "counts": [1, 2, 10**12]}))


def test_read_labelme_primitives_and_groups(reader):
    Image.fromarray(np.full((4, 5), 255, np.uint8)).save(bitmap := io.BytesIO(), "PNG")
    entries = [
        {"label": "box", "shape_type": "rectangle", "points": [[4, 3], [0, 0]]},
        {"label": "disc", "shape_type": "circle", "points": [[0, 0], [3, 4]]},
        {"label": "L", "points": L_SHAPE.tolist(), "group_id": 0},
        {"label": "L", "points": (L_SHAPE + 9).tolist(), "group_id": 0},
        {"label": "strip", "shape_type": "linestrip", "points": L_SHAPE.tolist()},
        {
            "label": "m",
            "shape_type": "mask",
            "points": [[7, 8], [11, 11]],
            "mask": base64.b64encode(bitmap.getvalue()).decode(),
        },
    ]
    shapes = reader({"shapes": entries})
    assert (shapes.names, shapes.left_out) == (["box", "disc", "L", "m"], {"open lines": 1})
    assert compute_areas(shapes) == pytest.approx([12, 25 * math.pi, 12, 19.5], rel=1e-3)
    assert shapes.polygons()[3].bounds == (7, 8, 12, 12)


def test_read_geojson_holes_parts_and_qupath_properties(reader):
    shape = shapely.MultiPolygon(
        [shapely.box(0, 0, 9, 9) - shapely.box(1, 1, 3, 3), shapely.box(20, 0, 22, 2)]
    )
    plain, qupath = (
        reader({"type": "Feature", "geometry": shapely.geometry.mapping(geometry), "properties": properties})
        for geometry, properties in (
            (shape, {"name": "a", "age": 3}),
            (shape.reverse(), {"classification": {"name": "Tumor"}}),
        )
    )
    assert plain.polygons()[0].equals(shape)
    assert qupath.polygons()[0].equals(shape)
    assert (plain[0].name, plain[0].labels, plain[0].y_down) == ("a", {"age": 3}, False)
    assert (qupath[0].labels, qupath[0].y_down) == ({"classification": "Tumor"}, True)


def test_geojson_lonlat_requires_coordinates_option(reader):
    box = shapely.geometry.mapping(shapely.box(10.1, 59.5, 11.1, 60.5))
    with pytest.raises(FormletsError, match='coordinates="lonlat"'):
        reader(box)
    assert compute_areas(reader(box, coordinates="plane")) == pytest.approx([1])
    assert compute_areas(reader(box, coordinates="lonlat")) == pytest.approx([111.195**2 / 2], rel=1e-3)


def test_truncated_or_deeply_nested_json_is_rejected(reader):
    with pytest.raises(FormletsError, match=r"truncated.*line 2"):
        reader('{"shapes":\n [')
    with pytest.raises(FormletsError, match="nested too deeply"):
        reader("[" * 100_000)


def test_svg_applies_transforms_viewbox_and_units(svg_reader):
    triangle = '<g transform="translate(10,0)"><polygon transform="scale(2)" points="1,1 2,1 1,2"/></g>'
    assert svg_reader(triangle)[0].rings[0][0].tolist() == [12, 2]
    np.testing.assert_allclose(
        svg_reader(triangle, 'width="1in" height="1in" viewBox="10 0 48 48"')[0].rings[0][0], [4, 4]
    )
    assert compute_areas(svg_reader('<circle r="10" transform="skewX(40)"/>')) == pytest.approx(
        [100 * math.pi], rel=1e-3
    )


@pytest.mark.parametrize(
    ("inner", "rule", "area"),
    [("h2v2h-2z", "", 81), ("v2h2v-2z", "", 77), ("h2v2h-2z", "fill-rule:evenodd", 77)],
)
def test_svg_holes_follow_fill_rule(svg_reader, inner, rule, area):
    assert compute_areas(svg_reader(f'<g style="{rule}"><path d="M0 0h9v9h-9z M1 1{inner}"/></g>')) == [area]


def test_svg_reads_only_rendered_elements(svg_reader):
    shapes = svg_reader(
        '<defs><rect id="a" width="2" height="3"/><rect id="b" width="9" height="9"/></defs>'
        '<symbol id="s"><circle r="4"/></symbol><use href="#a" x="5"/>'
        '<rect width="4" height="4" display="none"/><rect width="4" height="4" visibility="hidden"/>'
        '<path d="M0 0L5 5 9 0" fill="none"/><use href="other.svg#b"/>'
    )
    assert ([polygon.bounds for polygon in shapes.polygons()], shapes.left_out) == (
        [(5, 0, 7, 3)],
        {"open lines": 1},
    )


def test_malformed_or_recursive_svg_is_rejected(svg_reader, reader):
    with pytest.raises(FormletsError, match="'x' in the data"):
        svg_reader('<path d="M0 0h9v9h-4x9z"/>')
    with pytest.raises(FormletsError, match="expands to over"):
        svg_reader(
            '<g id="g0"/>'
            + "".join(f'<g id="g{i + 1}">' + f'<use href="#g{i}"/>' * 9 + "</g>" for i in range(12))
        )
    with pytest.raises(FormletsError, match="uses itself"):
        svg_reader('<g id="g"><use href="#g"/></g>')
    with pytest.raises(FormletsError, match="entity"):
        reader('<!DOCTYPE svg [<!ENTITY a SYSTEM "other.txt">]><svg>&a;</svg>', "in.svg")


def test_labelme_point_group_becomes_landmarks(reader):
    points = [{"label": "a", "shape_type": "point", "points": [xy], "group_id": 1} for xy in L_SHAPE.tolist()]
    [shape] = reader({"shapes": points})
    assert (shape.roles, shape.rings[0].tolist()) == (["landmarks"], L_SHAPE.tolist())
    assert reader({"shapes": [*points[:2], {"points": L_SHAPE.tolist()}]}).left_out == {"stray points": 2}


def test_malformed_labelme_entry_keeps_other_curves(reader):
    line = {"label": "line", "shape_type": "linestrip", "points": L_SHAPE.tolist()}
    for options in ({}, {"kind": "curves"}):
        with pytest.warns(formlets.FormletsWarning, match="'bad' is an invalid linestrip"):
            shapes = reader({"shapes": [line, line | {"label": "bad", "points": [[1]]}]}, **options)
        assert shapes.names == ["line", "bad"]


def make_feature(geometry, **properties):
    return {"type": "Feature", "geometry": shapely.geometry.mapping(geometry), "properties": properties}


@pytest.mark.parametrize("name", ["urn:ogc:def:crs:EPSG::4269", "EPSG:4258", "urn:ogc:def:crs:OGC:1.3:CRS84"])
def test_geographic_crs_is_projected(reader, name):
    crs = {"type": "name", "properties": {"name": name}}
    shapes = reader({"crs": crs, "features": [make_feature(shapely.box(-101, 59.5, -100, 60.5))]})
    assert compute_areas(shapes) == pytest.approx([111.195**2 / 2], rel=1e-3)


def test_projected_crs_is_not_reprojected(reader):
    crs = {"type": "name", "properties": {"name": "EPSG:24326"}}
    assert compute_areas(reader({"crs": crs, "features": [make_feature(shapely.box(1, 1, 3, 3))]})) == [4]


def test_geometry_collection_yields_one_shape_per_geometry(reader):
    cells = [shapely.geometry.mapping(shapely.box(0, 0, side, side)) | {"cell": side} for side in (2, 3)]
    shapes = reader({"type": "GeometryCollection", "geometries": cells})
    assert (shapes.names, compute_areas(shapes)) == (["2", "3"], [4, 9])


def test_qupath_derived_classes_and_planes_become_labels(reader):
    features = [
        make_feature(shapely.box(0, 0, 9, 9), classification={"names": ["Tumor", "Positive"]}) for _ in "ab"
    ]
    features[1]["geometry"] |= {"plane": {"c": -1, "z": 3, "t": 1}}
    labels = [shape.labels for shape in reader({"features": features})]
    assert labels == [{"z": z, "t": t, "classification": "Tumor: Positive"} for z, t in ((0, 0), (3, 1))]


def test_coco_round_trip_preserves_image_sizes_and_ids(reader, tmp_path):
    document = make_coco_document([[10, 10, 300, 10, 300, 200]], [[0, 5, 30, 5, 30, 20, 0, 20]], iscrowd="0")
    document["images"][0] |= {"width": 640, "height": 480}
    document["annotations"][0] |= {"id": 7.0, "image_id": 5.0}
    document["annotations"][1] |= {"iscrowd": "1"}
    shapes = reader(document)
    assert [(shape.name, shape.flags) for shape in shapes] == [("7", ""), ("1", "crowd,cut")]
    formlets.decode(formlets.encode(shapes, k=2), tmp_path / "out.json")
    written = json.loads((tmp_path / "out.json").read_text())
    assert (written["images"], written["categories"]) == (document["images"], document["categories"])
    keys = ("id", "image_id", "category_id", "iscrowd")
    assert [[entry[key] for key in keys] for entry in written["annotations"]] == [[7, 5, 2, 0], [1, 5, 2, 1]]


def test_label_studio_error_suggests_coco_export(reader):
    with pytest.raises(FormletsError, match=r"Label Studio.*COCO"):
        reader([{"id": 1, "data": {"image": "a.jpg"}, "annotations": [{"result": []}]}])


@pytest.mark.parametrize(
    ("data", "rule", "area"),
    [
        ("M0 0H60V60H0Z M30 30H90V90H30Z", "evenodd", 5400),
        ("M0 0H60V60H0Z M30 30H90V90H30Z", "nonzero", 6300),
        ("M0 0H60V60H0Z M30 30V90H90V30Z", "nonzero", 5400),
        ("M0 0H40V30H10V10H30V40H0Z", "evenodd", 1100),
    ],
)
def test_self_intersecting_svg_paths_follow_fill_rule(svg_reader, data, rule, area):
    assert compute_areas(svg_reader(f'<path fill-rule="{rule}" d="{data}"/>')) == [area]


def test_svg_symbols_scale_to_use_element(svg_reader):
    shapes = svg_reader(
        '<symbol id="s" viewBox="5 5 10 10"><rect x="5" y="5" width="10" height="10"/></symbol>'
        '<use href="#s" width="80" height="80"/><use href="#s" x="7" width="40" height="20" '
        'transform="scale(2)"/>'
    )
    assert [polygon.bounds for polygon in shapes.polygons()] == [(0, 0, 80, 80), (34, 0, 74, 40)]


@pytest.mark.parametrize(
    "hidden",
    [
        '<rect opacity="0" {}/>',
        '<g style="opacity: 0.0"><rect opacity="1" {}/></g>',
        '<rect fill="none" {}/>',
        '<rect fill-opacity="0" stroke="red" stroke-width="0" {}/>',
        '<rect fill="rgba(0, 0, 0, 0)" stroke="transparent" {}/>',
        '<g visibility="collapse"><rect {}/></g>',
        '<rect transform="scale(0)" {}/>',
        "<clipPath><rect {}/></clipPath>",
        "<pattern><rect {}/></pattern>",
        "<switch><g/><rect {}/></switch>",
        '<style>#layer > rect {{ DISPLAY: None }}</style><g id="layer"><rect {}/></g>',
        '<rect class="a b" style="display:inline" {}/><style>rect.a.b {{ display: none !important }}</style>',
    ],
)
def test_svg_skips_invisible_elements(svg_reader, hidden):
    visible = '<switch><g requiredExtensions="x"/><rect id="ok" width="2" height="2"/></switch>'
    assert svg_reader(visible + hidden.format('width="9" height="9"')).names == ["ok"]


def test_geojson_accepts_zero_and_null_names(reader):
    box = shapely.box(0, 0, 2, 2)
    assert reader({"features": [make_feature(box, id=None), make_feature(box, id=None)]}).names == ["0", "1"]
    assert reader({"features": [make_feature(box, name=5), make_feature(box, name=0)]}).names == ["5", "0"]


def test_qupath_nuclei_are_counted_as_left_out(reader):
    cell = make_feature(shapely.box(0, 0, 9, 9), objectType="cell")
    shapes = reader(cell | {"nucleusGeometry": shapely.geometry.mapping(shapely.box(2, 2, 4, 4))})
    assert (compute_areas(shapes), shapes.left_out) == ([81], {"nuclei of cells": 1})
