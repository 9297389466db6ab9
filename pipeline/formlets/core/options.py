"""Every option, declared once with its default, for Python, the command line and the store.

A group is either shared by several commands, or holds the options of one command.
"""

import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any, ClassVar

from formlets.core.errors import OptionError
from formlets.core.option_types import (
    Options,
    declare_choice,
    declare_flag,
    declare_labels,
    declare_number,
    declare_object,
    declare_text,
    validate_text,
)
from formlets.core.units import PixelSize

PLANNED_FORMLETS = 32
PLANNED_WITH_MAX_ERROR = 128
MAX_FORMLETS = 512
MAX_MODES = 512
MIN_OVERLAP = 0.9
"""A code is faithful if its shape's intersection over union with the input is at least this."""
PAPER_GRID = 51
TOLERANCE = 5e-5
"""The maximum deviation of a decoded ring's edges from the curve, in the units of `error`."""
_MAX_SEED = 2**32 - 1


def _validate_table(name: str, value: Any) -> Any:
    if not isinstance(value, str) and not hasattr(value, "iterrows"):
        raise OptionError(f"`{name}` must be a path or a data frame, not {value!r}.")
    return value


def _validate_size(name: str, value: Any) -> str:
    if isinstance(value, tuple | list):
        return "x".join(map(str, value))
    return str(value) if isinstance(value, numbers.Real) else validate_text(name, value)


class ReadOptions(Options):
    """How to interpret input files, and which of their shapes to select."""

    section = "Reading options"
    keeps_gaps: ClassVar[bool] = False
    keeps_images_whole: ClassVar[bool] = False

    labels: Any = declare_object(
        "TABLE",
        "path or pandas.DataFrame",
        "Table of labels, joined on name, on source, or on source and id.",
        validate=_validate_table,
    )
    share_labels: bool = declare_flag("Let one row of `labels` match files in different directories.")
    parents: Any = declare_object(
        "INPUT",
        "any input, or a label image's name or a channel's number in the same files",
        "Label each shape with the shape of this input that contains it, such as its cell.",
    )
    where: str | None = declare_text(
        "CONDITION", "Select shapes by a condition, such as 'dose > 0 and not cut'."
    )
    largest: bool = declare_flag("Select only the largest object of each image.")
    kind: str | None = declare_choice(
        None, "outlines", "curves", "landmarks", help="Type of the point lists."
    )
    y_axis: str | None = declare_choice(
        None, "up", "down", help="Direction of y. Default for tables and arrays: up."
    )
    layout: str | None = declare_choice(
        None,
        *("nk2", "k2n", "n2k", "xyxy", "xxyy", "xyxy-rows", "xxyy-rows", "xyxy-columns", "xxyy-columns"),
        help="Order of an array's axes, or of the coordinates in a row.",
    )
    columns: str | None = declare_text(
        "ROLE=COLUMN,...", "Columns that hold name, x, y, ring, hole or order, and columns to ignore."
    )
    select: str | None = declare_text("NAME", "Array, sheet or label image to read, if a file has several.")
    channel: int | None = declare_number(
        int, 0, 1_000_000, "Read only this channel of a stack, counting from 0."
    )
    decimal: str | None = declare_choice(
        None, "point", "comma", help="Decimal separator, if it is ambiguous."
    )
    encoding: str | None = declare_text("NAME", "Encoding of text files, such as cp1252. Default: UTF-8.")
    mask: str | None = declare_choice(
        None, "binary", "labels", help="Type of an image. With this option, arrays are read as images."
    )
    threshold: float | None = declare_number(
        float, -1e30, 1e30, "Intensity threshold for segmentation. Default: estimated from each image."
    )
    foreground: str | None = declare_choice(
        None, "light", "dark", help="Intensity of a mask's objects. Default: the opposite of its border."
    )
    min_area: float | None = declare_number(
        float, 0, 1e12, "Minimum area of objects and holes in pixels. It replaces the automatic size filter."
    )
    fill_holes: bool = declare_flag("Fill the holes of every shape.")
    pixel_size: Any = declare_object(
        "SIZE",
        "str, float or (float, float)",
        "Pixel size, such as 0.5um, 0.5x0.25um or 600dpi; or 'file' to use any resolution tag.",
        validate=_validate_size,
    )
    source_size: Any = declare_object(
        "WIDTHxHEIGHT",
        "str or (int, int)",
        "Size in pixels of the image that YOLO's normalised coordinates refer to.",
        validate=_validate_size,
    )
    missing: str | None = declare_choice(
        None, "minus-one", "none", help="Whether -1 -1 is a missing landmark in TPS."
    )
    coordinates: str | None = declare_choice(None, "lonlat", "plane", help="Coordinate system of a map.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.share_labels and self.labels is None:
            raise OptionError("`share_labels` needs `labels`.")
        if self.pixel_size not in (None, "file") and not self.explicit_pixel_size:
            raise OptionError(
                f"`pixel_size` must look like 0.5, 0.5um, 0.5x0.25um or 600dpi, not {self.pixel_size!r}."
            )
        if self.source_size is not None and not self.source_pixels:
            raise OptionError(f"`source_size` must look like 640x480, not {self.source_size!r}.")
        if self.mask == "labels" and (self.threshold is not None or self.foreground):
            raise OptionError('`mask="labels"` cannot be combined with `threshold` or `foreground`.')
        try:
            "a".encode(self.encoding or "utf-8")
        except LookupError:
            raise OptionError(
                f"`encoding` must name a text encoding, such as cp1252 or utf-16, not {self.encoding!r}."
            ) from None

    @property
    def explicit_pixel_size(self) -> PixelSize | None:
        return PixelSize.parse(self.pixel_size or "")

    @property
    def source_pixels(self) -> tuple[int, int] | None:
        """The width and height in `source_size`."""
        match = re.fullmatch(r"\s*([1-9]\d{0,8})\s*[x×]\s*([1-9]\d{0,8})\s*", self.source_size or "", re.I)
        return (int(match[1]), int(match[2])) if match else None


class GapReadOptions(ReadOptions):
    """Reading for completion: hidden points are kept, and shapes are not cleaned."""

    keeps_gaps = True


class OccludedReadOptions(GapReadOptions):
    """Reading for completion behind an occluder, which needs all shapes of an image in one block."""

    keeps_images_whole = True


class ComputeOptions(Options):
    """Where the work runs. Results do not depend on these options."""

    section = "Computing options"

    workers: int | None = declare_number(
        int, 1, 100_000, "Number of workers. Default: one for small jobs, and one per core for large ones."
    )
    cluster: str | None = declare_text(
        "ADDRESS_OR_FILE", "Address or scheduler file of a Dask scheduler, or a cluster config file."
    )


class EncodeComputeOptions(ComputeOptions):
    dictionary_shards: int | None = declare_number(
        int, 1, 4096, "Number of tasks that share each dictionary scan."
    )


class OutputOptions(Options):
    section = "Output options"

    image_size: int | None = declare_number(int, 16, 20_000, "Maximum side of PNG or SVG output, in pixels.")
    antialias: bool = declare_flag("Set each pixel of a PNG file to the fraction that the shape covers.")
    figure: Any = declare_object("FILE", "path", "A .png, .svg or .pdf file to plot the result into.")
    overwrite: bool = declare_flag("Replace a formlets store that holds a different result.")


class InfoOptions(Options):
    verify: bool = declare_flag("Reread a store, and list the blocks that fail their checksums.")
    preview: Any = declare_object(
        "DIR", "path", "Directory for a PNG file per image, with its outlines and ids."
    )


class ConvertOptions(Options):
    codes: bool = declare_flag("Write a run's codes as a table with one row per ring, instead of its shapes.")


class CodingOptions(Options):
    """How to encode outlines. An option that is None takes the method's own value."""

    section = "Coding options"

    method: str = declare_choice("refined", "fast", "best", "dictionary", "descent", help="Pursuit method.")
    basis: str = declare_choice("gabor", "gaussian", "spline", "oriented", "twisted", help="Formlet basis.")
    k: int | None = declare_number(
        int,
        0,
        MAX_FORMLETS,
        f"Formlets per outline. Default: {PLANNED_FORMLETS}, or more if a shape needs them.",
    )
    max_error: float | None = declare_number(float, 1e-6, 1, "Use the fewest formlets that reach this error.")
    frame: str = declare_choice("uniform", "paper", help="Normalisation. 'paper' scales x and y separately.")
    grid: int | None = declare_number(
        int,
        2,
        1024,
        "Take candidates from a dictionary of N × N centres.",
        metavar="[N]",
        is_flag=False,
        flag_value=PAPER_GRID,
    )
    scales: int | None = declare_number(int, 1, 256, "Number of scales in the dictionary.")
    descents: int | None = declare_number(
        int, 0, 1024, "Number of best candidates to refine by least squares."
    )
    xtol: float | None = declare_number(float, 0, 1, "Relative step size at which a descent stops.")
    ftol: float | None = declare_number(float, 0, 1, "Relative error reduction at which a descent stops.")
    device: str = declare_choice("cpu", "gpu", help="Device that scans the dictionary. 'gpu' implies `grid`.")


class EncodeOptions(Options):
    append: bool = declare_flag(
        "Add to an existing run with its settings, and encode only the shapes that it lacks. "
        "With `overwrite`, also replace the shapes that have changed in their files."
    )


class RunOptions(Options):
    partial: bool = declare_flag("Accept an unfinished run, and count its pending shapes as left out.")


class DecodeOptions(Options):
    k: int | None = declare_number(int, 0, math.inf, "Use only the first k formlets.")
    points: int | None = declare_number(
        int,
        3,
        65_536,
        "Number of equally spaced points per ring. A shape that then self-intersects is flagged.",
    )
    tolerance: float = declare_number(
        float, 1e-9, 0.1, "Maximum deviation of an edge from the curve, in the units of the error.", TOLERANCE
    )


class MatchOptions(Options):
    """Which shapes to align, and how to find their point correspondence."""

    section = "Alignment options"

    landmarks: bool = declare_flag("Treat the points as landmarks, which already correspond.")
    points: int = declare_number(int, 8, 1024, "Number of points on each outline.", 128)
    match: str = declare_choice("elastic", "arc", help="Match outlines elastically, or by equal arc length.")
    orientation: str = declare_choice("free", "keep", help="'keep' rotates each outline by at most 50°.")
    slide: bool = declare_flag('Slide semilandmarks along their curves. Implied unless `match="arc"`.')
    sliders: Any = declare_object(
        "TABLE",
        "path, pandas.DataFrame or array of shape (sliders, 3)",
        "Sliding semilandmarks, in geomorph's columns before, slide and after.",
    )
    slide_by: str = declare_choice("bending", "procrustes", "none", help="Criterion that sliding minimises.")
    curve_points: int | None = declare_number(
        int, 0, 512, "Semilandmarks per curve; 0 ignores curves. Default: as digitised, up to 50."
    )
    impute_missing: bool = declare_flag("Estimate missing landmarks from the mean, by a thin-plate spline.")
    align: str = declare_choice(
        "similarity", "rigid", "none", help="Transformation to remove. 'rigid' keeps size."
    )
    reflect: bool = declare_flag("Mirror the minority of shapes that then fit better.")
    keep_cut: bool = declare_flag("Include the shapes that an image's border cuts.")


class AnchorOptions(Options):
    """Known correspondences. They belong to the shapes that are read, so a model does not store them."""

    section = MatchOptions.section

    anchors: Any = declare_object(
        "LANDMARKS", "any input", "Landmarks that constrain the matching, joined by name."
    )


class ModelOptions(MatchOptions):
    """How to align shapes, and how many modes to keep."""

    projection: ClassVar[str] = "orthogonal"

    variance: float = declare_number(
        float, 1e-6, 1, "Keep the modes that explain this fraction of the variance.", 0.98
    )
    modes: int | None = declare_number(int, 1, MAX_MODES, "Keep this many modes instead.")
    tangent: bool = declare_flag("Project orthogonally onto the tangent space at the mean.")
    resolution: int = declare_number(int, 16, 128, "Grid cells along each side of a level set.", 64)
    formlets: int = declare_number(
        int, 1, MAX_FORMLETS, "Maximum number of warps in a formlet model's chain.", 256
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tangent and self.align != "similarity":
            raise OptionError('`tangent=True` needs `align="similarity"`.')
        if self.reflect and self.align == "none":
            raise OptionError(
                '`reflect=True` needs an alignment, and cannot be combined with `align="none"`.'
            )
        if self.curve_points in (1, 2):
            raise OptionError("`curve_points` must be 0, or at least 3.")
        if self.slide and self.slide_by == "none":
            raise OptionError('`slide=True` cannot be combined with `slide_by="none"`.')
        if self.sliders is not None or self.impute_missing or self.curve_points:
            object.__setattr__(self, "landmarks", True)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> ModelOptions:
        """Return the options that a stored result was computed with.

        Settings without `match` are from format 1, which matched by equal arc length and ignored curves.
        """
        known = {option.name: settings[option.name] for option in fields(cls) if option.name in settings}
        legacy_defaults = {"curve_points": 0} if settings["landmarks"] else {"match": "arc"}
        is_central = settings.get("tangent") and settings.get("projection") != cls.projection
        return (CentralProjectionOptions if is_central else cls)(
            **known if "match" in settings else known | legacy_defaults
        )

    @property
    def settings(self) -> dict[str, Any]:
        """These options as a result stores them."""
        return asdict(self) | ({"projection": self.projection} if self.tangent else {})


class CentralProjectionOptions(ModelOptions):
    """The options of a stored model whose shapes were scaled, and not projected, onto the tangent space."""

    projection = "central"


class FitOptions(Options):
    kind: str | None = declare_choice(
        None,
        "points",
        "levelset",
        "formlet",
        help="Type of model. Default: formlet, or points for landmarks.",
    )
    read_as: str | None = declare_choice(
        None, "outlines", "curves", "landmarks", help="Type of the point lists, which is `kind` elsewhere."
    )


class SampleOptions(Options):
    n: int = declare_number(int, 1, 1e8, "Number of shapes.", 1, required=True)
    limit: float = declare_number(
        float, 0, math.inf, "Truncate each mode at this many standard deviations.", 3.0
    )
    seed: int | None = declare_number(int, 0, math.inf, "Random seed. Default: a different one each time.")


class LandmarkOptions(Options):
    examples: Any = declare_object(
        "LANDMARKS", "any input", "Landmarks of some shapes, with their names and coordinates.", required=True
    )


class TextureOptions(Options):
    images: Any = declare_object(
        "DIR", "path", "Directory with an image per shape, named as the shape or its file.", required=True
    )
    image_size: int = declare_number(int, 16, 4096, "Pixels along the longer side of the mean shape.", 128)


class LocateOptions(Options):
    """Which poses and shapes of a model to search for in an image."""

    min_size: float | None = declare_number(
        float, 8, 1e6, "Minimum length of the object in pixels. Default: 24, or 4% of the image's side."
    )
    max_size: float | None = declare_number(
        float, 8, 1e6, "Maximum length in pixels. Default: the image's diagonal."
    )
    orientation: str | None = declare_choice(
        None, "free", "keep", help="'keep' searches within 45° of the training shapes. Default: as the model."
    )
    reflect: bool = declare_flag(
        "Also search for mirror images. Implied if the model was fitted with `reflect`."
    )
    limit: float = declare_number(float, 0, 10, "Clip each score to this many standard deviations.", 3.0)
    start: Any = declare_object(
        "INPUT",
        "any input",
        "Initial outlines or upright rectangles, named after their images. Each gives one shape. "
        "Default: each image is searched for its best fit.",
    )
    box: Any = declare_object(
        "L,T,R,B",
        "str or four numbers",
        "Left, top, right and bottom of the object in every image, in pixels.",
    )
    examples: Any = declare_object(
        "INPUT", "any input", "True outlines, to learn the boundary's appearance from."
    )
    images: Any = declare_object(
        "DIR", "path or dict of arrays", "Images of `examples`, named as the outlines or their files."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_size and self.max_size and self.min_size > self.max_size:
            raise OptionError(f"`min_size` must not exceed `max_size`, which is {self.max_size:g}.")


class MeasureOptions(Options):
    features: Any = declare_object(
        "SET,...",
        "str or list of str",
        "Any of basic, fourier and signature. For a run, basic includes the code's errors.",
        "basic",
        multiple=True,
    )
    harmonics: int = declare_number(
        int, 1, 256, "Number of harmonics of the elliptic Fourier descriptors.", 20
    )
    by: Any = declare_labels(
        "Labels to group by. Each group gets one row, with means and standard deviations."
    )


class DistanceOptions(Options):
    rerank: bool = declare_flag("Diffuse distances over nearest neighbours. Each then depends on all shapes.")


class SearchOptions(Options):
    n: int = declare_number(int, 1, 1_000_000, "Number of matches per query.", 10)
    shortlist: int | None = declare_number(
        int, 1, 1e9, "Number of candidates to rank by the full distance. Default: grows with the collection."
    )
    query: Any = declare_object(
        "INPUT", "any input", "Shapes to search for. Default: each shape of the collection.", multiple=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shortlist and self.shortlist < self.n:
            raise OptionError(f"`shortlist` must be at least `n`, which is {self.n}.")


class ClassifierOptions(Options):
    """The settings that a classifier stores, besides those of its alignment."""

    size: bool = declare_flag("Use size as a feature, besides shape.")
    balanced: bool = declare_flag("Assume equal class priors, whatever the number of shapes in each class.")


class ClassifyOptions(Options):
    by: Any = declare_labels("Label to predict. With several, each combination is a class.", required=True)
    seed: int = declare_number(int, 0, _MAX_SEED, "Random seed of the cross-validation folds.", 0)


class GroupOptions(Options):
    n: int = declare_number(int, 2, 200, "Number of shape clusters.", 8)
    handed: bool = declare_flag("Distinguish shapes from their mirror images.")
    by: Any = declare_labels(
        "Labels whose levels are compared by their cluster frequencies, with a dendrogram."
    )
    means: Any = declare_object("OUT", "path", "File to write the mean shape of each cluster to.")


class TestOptions(Options):
    section = "Test options"

    permutations: int = declare_number(int, 1, 1e6, "Number of permutations for each p-value.", 999)
    seed: int = declare_number(int, 0, _MAX_SEED, "Random seed.", 0)


class DesignOptions(Options):
    section = TestOptions.section

    formula: str | None = declare_text(
        "TERMS", "Linear model over the labels and size, such as 'log(size) + species * site'."
    )
    within: str | None = declare_text(
        "LABEL", "Label of blocks. Their effect is removed first, and shapes are permuted only within them."
    )
    unit: str | None = declare_text(
        "LABEL", "Label of the replicates, such as dishes or animals. Default: images or shapes."
    )


class CompareOptions(Options):
    type: str = declare_choice("II", "I", "III", help="Type of the sums of squares.")
    features: str = declare_choice("shape", "signature", help="Test the aligned shapes, or their signatures.")
    by: Any = declare_labels(
        "Up to four labels, tested with their interactions and log size. "
        "With `formula`, the factors whose groups are compared."
    )


class MapOptions(Options):
    by: Any = declare_labels(
        "Labels that define the groups, or one covariate, which may be size.", required=True
    )
    reference: Any = declare_object(
        "GROUP", "label value", "Group to compare the others with. Default: the first."
    )


class AdjustOptions(Options):
    remove: Any = declare_object(
        "TERM", "str or list of str", "Terms whose effects are removed.", "log(size)", multiple=True
    )
    formula: str | None = declare_text(
        "TERMS",
        "Linear model to estimate them in, such as 'log(size) + species'. Default: those terms alone.",
    )
    shapes: Any = declare_object(
        "OUT", "path", "File, directory or store for the adjusted shapes, in the model's frame."
    )


class PlsOptions(Options):
    against: Any = declare_labels(
        "Numeric labels, which are standardised. size is centroid size.", required=True
    )


class SymmetryOptions(Options):
    individual: str | None = declare_text(
        "LABEL", "Label that identifies an individual across sides and replicates. Default: one per shape."
    )
    side: str | None = declare_text(
        "LABEL", "Label of left and right, one of which is mirrored. Default: use each shape's mirror image."
    )
    pairs: Any = declare_object(
        "TABLE",
        "path, pandas.DataFrame or array of shape (pairs, 2)",
        "Bilaterally paired landmarks, numbered from 1. The others lie on the symmetry axis.",
    )


class StatsOptions(Options):
    by: Any = declare_labels("Labels to group by. They add the dimension group.")
    test: bool = declare_flag("Test whether the groups' parameter distributions differ.")


class AnalysisOptions(Options):
    by: Any = declare_labels("Up to four labels to test together. Default: each suitable label alone.")
    reference: Any = declare_object(
        "GROUP",
        "label value",
        "Reference group of the maps. Default: one named like a control, or the first.",
    )
    figure_format: str = declare_choice("svg", "pdf", help="File format of the figures.")


class CompletionOptions(Options):
    occluder: Any = declare_object(
        "MASK",
        "any input or str",
        "Occluder: one mask for all, a directory with one per file, or 'neighbours'.",
    )
    prior: Any = declare_object(
        "INPUT",
        "any input or ShapeModel",
        "Complete shapes or their model. Default: bridge gaps with smooth curves.",
    )
    samples: int = declare_number(
        int,
        0,
        100,
        "Number of extra completions per shape, named name~1, name~2 and so on. Needs `prior`.",
        0,
    )


class AssembleOptions(Options):
    table: Any = declare_object(
        "TABLE", "path", "Table to write each curve's outline, order and direction to."
    )


class MorphOptions(Options):
    frames: int = declare_number(int, 2, 1000, "Number of shapes, including the first and the last.", 25)


class SynthesisOptions(Options):
    k: int | None = declare_number(
        int, 0, MAX_FORMLETS, f"Formlets per shape. Default: {PLANNED_FORMLETS}. With `like`, their maximum."
    )
    min_scale: float = declare_number(float, 0.01, 20, "Minimum formlet scale, in radii of the circle.", 0.7)
    max_scale: float = declare_number(float, 0.01, 20, "Maximum formlet scale.", 3.0)
    gain: float = declare_number(float, 0, 0.99, "Maximum gain, as a fraction of its no-fold bound.", 0.9)
    equal_area: bool = declare_flag(
        "Give every shape the area of the unit circle, and draw all at one scale."
    )
    min_thickness: float | None = declare_number(
        float, 0, 1, "Minimum width of any neck, limb or slit. Default with `like`: 0.06."
    )
    n: int = declare_number(int, 1, math.inf, "Number of shapes.", 1, required=True)
    like: Any = declare_object(
        "INPUT", "any input", "Population whose solidity, compactness, elongation and curvature to match."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_scale > self.max_scale:
            raise OptionError(f"`min_scale` must not exceed `max_scale`, which is {self.max_scale}.")
