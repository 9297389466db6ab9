"""Sample an input's files to detect properties that a single file cannot determine."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from formlets.core.errors import FormatError, convert_to_format_errors
from formlets.core.options import ReadOptions
from formlets.core.shapes import Shapes
from formlets.io.formats.role_inference import are_landmarks, may_be_landmarks
from formlets.io.images.segmentation import ImageType, detect_image_type
from formlets.io.images.stacks import InputContext, select_planes
from formlets.io.reading.discovery import Source
from formlets.kernels.geometry.rings import make_subsample_slice

_SAMPLE_IMAGES = 8
_SAMPLE_TABLES = 32
_MAX_IMAGE_BYTES = 1 << 25
_MAX_TABLE_BYTES = 1 << 16


@dataclass(frozen=True)
class FormatHints:
    """Properties detected from a sample of the input's files.

    Attributes
    ----------
    landmark_count : int
        Point lists of this length are landmarks. 0 if none were detected.
    label_families : frozenset of str
        The families that are label images. Paths in a family differ only in their numbers.
    has_outlines : bool
        Whether the input has masks or annotations, in which case its other images are only their originals.
    """

    landmark_count: int = 0
    label_families: frozenset[str] = frozenset()
    has_outlines: bool = False

    def get_context(self, source: Source) -> InputContext:
        """Return the hints that apply to one image file."""
        return InputContext(_make_family_key(source) in self.label_families, self.has_outlines)


def detect_format_hints(sources: Sequence[Source], options: ReadOptions) -> FormatHints:
    """Sample `sources` and return the hints. A single source is classified when it is read instead."""
    if len(sources) < 2:
        return FormatHints()
    files = [source for source in sources if source.format and not source.is_ome_zarr]
    images = [source for source in files if source.is_image]
    tables = [source for source in files if source.format and source.format.has_ambiguous_roles]
    stems = {source.file.stem for source in images}
    has_annotations = len(files) > len(images) + len(tables) or any(t.file.stem in stems for t in tables)

    types = defaultdict(set)
    layouts = defaultdict(set)
    if options.mask is None and options.threshold is None:
        for source, image_type, layout in _sample_images(images, options):
            types[_make_family_key(source)].add(image_type)
            layouts[_make_family_key(source)].add(layout)
    families = frozenset(key for key in types if ImageType.LABELS in types[key] and len(layouts[key]) == 1)
    has_masks = any(family_types & {ImageType.LABELS, ImageType.BINARY} for family_types in types.values())
    return FormatHints(_count_landmarks(tables, options), families, has_annotations or has_masks)


def _make_family_key(source: Source) -> str:
    return re.sub(r"[A-P]?\d+", "", source.relative_path)


def _sample_images(images: Sequence[Source], options: ReadOptions) -> Iterator[tuple[Source, ImageType, str]]:
    """Yield the type, and the shape and dtype, of sampled images. JPEGs are never labels, and are skipped."""
    small = (source for source in images if source.size < _MAX_IMAGE_BYTES)
    lossless = [source for source in small if source.file.suffix.lower() not in (".jpg", ".jpeg")]
    sample = lossless[make_subsample_slice(len(lossless), _SAMPLE_IMAGES - 2)] + lossless[1:2] + lossless[-1:]
    for source in dict.fromkeys(sample):
        # The task that reads the file raises the same error and reports it.
        with contextlib.suppress(FormatError), source.open_image(options) as file:
            pixels = file.load(select_planes(file, options)[0])
            yield source, detect_image_type(pixels, options), f"{pixels.values.shape} {pixels.values.dtype}"


def _count_landmarks(tables: Sequence[Source], options: ReadOptions) -> int:
    """Return the point count that identifies a point list as landmarks, or 0.

    Files with one specimen each are classified together, like a single file of all specimens.
    """
    small = [source for source in tables if source.size < _MAX_TABLE_BYTES]
    if options.kind or options.mask or options.keeps_gaps or len(small) < 2:
        return 0
    blocks: list[Shapes] = []
    for source in small[make_subsample_slice(len(small), _SAMPLE_TABLES)]:
        assert source.format is not None
        with contextlib.suppress(FormatError), convert_to_format_errors():
            blocks += filter(len, source.format.module.read_shapes(source.file, options))
        if blocks and not may_be_landmarks(blocks[-1]):
            return 0
    sample = Shapes.concat(blocks)
    return int(sample.rings.counts[0]) if are_landmarks(sample) else 0
