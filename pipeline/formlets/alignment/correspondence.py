"""Pipeline steps from a table of shapes to corresponding points, and from those to aligned points."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
import xarray

from formlets.alignment import tracks
from formlets.alignment.procrustes import (
    align_to_reference,
    are_mostly_landmarks,
    conjugate_rows,
    find_modelled_rings,
    is_projected,
)
from formlets.alignment.template import Template
from formlets.core import kinds, schema
from formlets.core.attributes import encode_attributes, get_dict_attribute
from formlets.core.calibration import require_common_unit
from formlets.core.dataset import from_dataset, read_columns, require_variable
from formlets.core.errors import FormletsError
from formlets.core.options import ModelOptions
from formlets.core.shapes import LANDMARKS, OUTLINE, Shapes
from formlets.engine.chunks import ChunkRows, map_rows, map_shapes
from formlets.engine.executor import Executor
from formlets.io.population import reject_possible_landmarks, require_same_landmarks
from formlets.kernels.geometry.rings import Rings, as_xy, make_subsample_slice

ANCHORS = "template_anchors"
"""Name of the table variable with each shape's anchors, as complex points in input coordinates."""
_SAMPLE_SHAPES = 16_384
_ELASTIC_ROWS = 256
_NOT_AN_OUTLINE = "is an open curve or a set of landmarks, among outlines."
_FITS_MIRRORED = "whether the shape's mirror image would clearly fit better"
_FLOAT_POSE = ("center_x", "center_y", "zoom", "angle", "centroid_size")
_MATCH_VARIABLES = ("points", "mirrored", "fits_mirrored", "message")


def load_sample(executor: Executor, table: xarray.Dataset) -> xarray.Dataset:
    """Load all rows of `table`, or `_SAMPLE_SHAPES` evenly spaced rows if it has more."""
    sample = table.isel(shape=make_subsample_slice(table.sizes["shape"], _SAMPLE_SHAPES))
    [sample] = executor.compute("Sampling", 0, sample)
    return sample.load()


def learn_correspondence(
    executor: Executor,
    table: xarray.Dataset,
    options: ModelOptions,
    has_explicit_roles: bool,
    needs_outlines: bool = False,
) -> tuple[Template, xarray.Dataset]:
    """Learn the template of a table, and return it with the table's correspondence.

    `has_explicit_roles` is true if the input or the user specifies whether shapes are outlines or landmarks.
    """
    sample = load_sample(executor, table)
    template = _learn_template(sample, options, has_explicit_roles, needs_outlines)
    if template.atlas is None:
        return template, compute_correspondence(table, template)
    # The mean requires matched points. If the sample is the whole table, they are reused for the result.
    is_full_table = sample.sizes["shape"] == table.sizes["shape"]
    matched = compute_correspondence(table if is_full_table else sample, template)
    seconds = template.seconds_per_shape * sample.sizes["shape"]
    matched = xarray.Dataset({name: matched.variables[name] for name in _MATCH_VARIABLES})
    [computed] = executor.compute("Matching", seconds, matched)
    is_usable = computed["points"].notnull().values[:, 0, 0]
    mirrored = computed["mirrored"].values[is_usable]
    is_flipped = sample["y_down"].values[is_usable] ^ mirrored
    z = conjugate_rows(computed["points"].values[is_usable] @ [1, 1j], is_flipped)
    template = template.with_mean_reference(z, mirrored)
    if not is_full_table:
        return template, compute_correspondence(table, template)
    variables = {name: computed.variables[name] for name in _MATCH_VARIABLES}
    return template, _as_correspondence(table, variables, template)


def _learn_template(
    sample: xarray.Dataset, options: ModelOptions, has_explicit_roles: bool, needs_outlines: bool
) -> Template:
    """Validate `options` against the shapes of `sample`, and learn a template from the usable ones."""
    shapes = from_dataset(sample)
    if not needs_outlines and are_mostly_landmarks(shapes):
        options = replace(options, landmarks=True)
    has_anchors = ANCHORS in sample
    outline_options = {
        "match": options.match != ModelOptions.match,
        "orientation": options.orientation != ModelOptions.orientation,
        "anchors": has_anchors,
    }
    specified = [name for name, is_specified in outline_options.items() if is_specified]
    if options.landmarks and specified:
        raise FormletsError(f"`{specified[0]}` is for outlines, and these shapes are landmarks.")
    if not options.landmarks and options.slide_by != ModelOptions.slide_by:
        raise FormletsError("`slide_by` is for semilandmarks, and these shapes are outlines.")
    if has_anchors and options.match == "arc":
        raise FormletsError('`anchors` cannot be combined with `match="arc"`, which uses equal steps.')
    is_usable = find_modelled_rings(shapes, options.landmarks) >= 0
    if not is_usable.any():
        raise FormletsError('No shape is usable. To close open curves, pass `kind="outlines"`.')
    shapes = shapes if is_usable.all() else shapes[is_usable]
    has_outline_options = specified or options.slide or options.points != ModelOptions.points
    if options.landmarks:
        require_same_landmarks(shapes)
    elif not (has_explicit_roles or needs_outlines or has_outline_options):
        reject_possible_landmarks(shapes)
    if options.align != "similarity":
        require_common_unit(shapes, 'Pass `align="similarity"`, which normalises size.')
    return Template.learn(shapes, options, sample[ANCHORS].values[is_usable] if has_anchors else None)


def get_template(correspondence: xarray.Dataset) -> Template:
    """Return a template with the options and reference that produced `correspondence`."""
    if not (settings := get_dict_attribute(correspondence, "settings")):
        raise FormletsError("The dataset has no attribute 'settings', which records the matching options.")
    reference = require_variable(correspondence, "reference", ("point", "xy")).values
    return Template(ModelOptions.from_settings(settings), reference @ [1, 1j])


def compute_correspondence(table: xarray.Dataset, template: Template) -> xarray.Dataset:
    """Return `table` with corresponding `points` in input coordinates. They are NaN for unusable shapes."""
    outputs: dict[str, Any] = {
        "points": ({"point": len(template.reference), "xy": 2}, float),
        "mirrored": ({}, bool),
        "fits_mirrored": ({}, bool),
        "message": ({}, object),
    }
    if template.semilandmarks is not None and len(template.semilandmarks.sliders):
        outputs["sliding_origin"] = ({"xy": 2}, float)
        outputs["unslid_size"] = ({}, float)
    if template.atlas is None:
        variables = map_shapes(functools.partial(_match_chunk, template, ()), table, outputs)
        return _as_correspondence(table, variables, template)

    hints = {"anchors": table.variables[ANCHORS]} if ANCHORS in table else {}
    ordered = table
    rows: ChunkRows = _ELASTIC_ROWS
    if table_tracks := tracks.find_tracks(table):
        ordered = table.isel(shape=table_tracks.order)
        hints = {name: hint[table_tracks.order] for name, hint in hints.items()}
        hints["links"] = xarray.Variable("shape", table_tracks.links)
        rows = tracks.compute_track_chunk_sizes(table_tracks.links, _ELASTIC_ROWS)
    function = functools.partial(_match_chunk, template, tuple(hints))
    variables = map_shapes(function, ordered, outputs, list(hints.values()), rows)
    if table_tracks:
        variables = {name: variable[np.argsort(table_tracks.order)] for name, variable in variables.items()}
    return _as_correspondence(table, variables, template)


def _as_correspondence(
    table: xarray.Dataset, variables: dict[str, xarray.Variable], template: Template
) -> xarray.Dataset:
    variables["mirrored"].attrs["long_name"] = schema.POSE["mirrored"]
    variables["fits_mirrored"].attrs["long_name"] = _FITS_MIRRORED
    result = table.drop_vars(ANCHORS, errors="ignore").assign(variables)
    result = result.set_coords(["mirrored", "fits_mirrored"]).assign_coords(
        xy=np.array(["x", "y"], object), reference=(("point", "xy"), as_xy(template.reference))
    )
    return _with_header(result, kinds.CORRESPONDENCE, template)


def _with_header(result: xarray.Dataset, kind: kinds.ResultKind, template: Template) -> xarray.Dataset:
    return result.assign_attrs(encode_attributes({"kind": kind.name, "settings": template.options.settings}))


def _match_chunk(
    template: Template, hint_names: tuple[str, ...], shapes: Shapes, *hints: np.ndarray
) -> dict[str, np.ndarray]:
    is_usable = find_modelled_rings(shapes, template.options.landmarks) >= 0
    z = np.full((len(shapes), len(template.reference) + 1), complex(np.nan, np.nan))
    mirrored = np.zeros(len(shapes), bool)
    fits_mirrored = np.zeros(len(shapes), bool)
    sizes = np.full((len(shapes), 1), np.nan)
    if is_usable.any():
        kwargs = {name: values[is_usable] for name, values in zip(hint_names, hints, strict=True)}
        if "links" in kwargs:
            # A track continues across an unusable frame. If that frame was its first, the next one starts it.
            track_numbers = np.cumsum(hints[-1] == tracks.TRACK_START)[is_usable]
            is_first = np.diff(track_numbers, prepend=-1) != 0
            kwargs["links"] = np.where(is_first, tracks.TRACK_START, kwargs["links"])
        matched = template.match(shapes if is_usable.all() else shapes[is_usable], **kwargs)
        z[is_usable, :-1] = matched.points
        z[is_usable, -1] = np.nan if matched.origins is None else matched.origins
        sizes[is_usable] = np.nan if matched.sizes is None else matched.sizes
        mirrored[is_usable] = matched.mirrored
        fits_mirrored[is_usable] = matched.fits_mirrored
    xy = conjugate_rows(z, shapes.columns["y_down"] ^ mirrored).view(float).reshape(*z.shape, 2)
    return {
        "points": xy[:, :-1],
        "sliding_origin": xy[:, -1],
        "unslid_size": sizes[:, 0],
        "mirrored": mirrored,
        "fits_mirrored": fits_mirrored,
        "message": np.where(shapes.usable & ~is_usable, _NOT_AN_OUTLINE, shapes.columns["message"]),
    }


def align_correspondence(correspondence: xarray.Dataset, template: Template) -> xarray.Dataset:
    """Replace `points` by the `aligned` points, with their `mean`, each shape's `distance` and its pose."""
    inputs = [require_variable(correspondence, "points", ("shape", "point", "xy"))]
    inputs += [require_variable(correspondence, name, ("shape",)) for name in ("y_down", "mirrored")]
    if template.options.sliders:
        inputs.append(require_variable(correspondence, "sliding_origin", ("shape", "xy")))
    if template.options.sliders and is_projected(template.options):
        inputs.append(require_variable(correspondence, "unslid_size", ("shape",)))
    outputs = {"aligned": ({"point": len(template.reference), "xy": 2}, float)}
    outputs |= dict.fromkeys(("distance", *_FLOAT_POSE), ({}, float))
    align_chunk = functools.partial(_align_chunk, template.reference, template.options)
    variables = map_rows(align_chunk, inputs, outputs)
    for name in _FLOAT_POSE:
        variables[name].attrs["long_name"] = schema.POSE[name]
    replaced = ["points", "reference", "sliding_origin", "unslid_size"]
    result = correspondence.drop_vars(replaced, errors="ignore").assign(variables).set_coords(_FLOAT_POSE)
    result["mean"] = (("point", "xy"), as_xy(template.reference))
    return _with_header(result, kinds.ALIGNMENT, template)


def _align_chunk(
    reference: np.ndarray,
    options: ModelOptions,
    points: np.ndarray,
    y_down: np.ndarray,
    mirrored: np.ndarray,
    origins: np.ndarray | None = None,
    unslid_sizes: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    is_flipped = y_down ^ mirrored
    z = conjugate_rows(np.ascontiguousarray(points, float).view(complex)[..., 0], is_flipped)
    centres = z.mean(axis=1) if origins is None else conjugate_rows(origins @ [[1], [1j]], is_flipped)[:, 0]
    with np.errstate(invalid="ignore"):
        aligned, distance, pose = align_to_reference(z, centres, mirrored, reference, options, unslid_sizes)
    pose = {name: np.where(np.isnan(distance), np.nan, values) for name, values in pose.items()}
    return pose | {"aligned": aligned.view(float).reshape(*z.shape, 2), "distance": distance}


def build_aligned_shapes(alignment: xarray.Dataset) -> Shapes:
    """Return the aligned points as shapes, with their names and labels."""
    rows = read_columns(alignment)
    settings = get_dict_attribute(alignment, "settings")
    role = LANDMARKS if settings["landmarks"] else OUTLINE
    rings = Rings.from_stack(alignment["aligned"].values)
    shapes = Shapes.build(rings, roles=role, labels=rows.labels, **rows.columns)
    shapes = shapes.with_columns(y_down=False, flags="")
    return shapes.with_columns(unit="") if settings["align"] == "similarity" else shapes
