"""The steps of reading, in order.

======== ====== ===================================================================
discover driver `discovery.find_sources`
read     worker `readers.read_source`
clean    worker `clean_block`, then `readers.assign_identifiers`
select   worker `run_source_steps`: the option `largest`, and a command's own steps
label    driver `Pipeline.apply`, which also selects
======== ====== ===================================================================

Everything after reading is a `Step`. One that needs only its own block belongs on the workers, in
`clean_block`. One that keeps state across blocks, or needs a large table, belongs in `Pipeline.apply`.
For an in-memory input the driver also runs the workers' steps.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from formlets.core.errors import convert_to_format_errors
from formlets.core.names import NameRegistry
from formlets.core.options import ReadOptions
from formlets.core.shapes import Shapes
from formlets.io.formats.role_inference import mark_open_curves
from formlets.io.reading import cleaning
from formlets.io.reading.condition import ROW_INDEX_LABEL, Condition
from formlets.io.reading.discovery import Source
from formlets.io.reading.file_pairing import ImagePairing, join_parents
from formlets.io.reading.format_detection import FormatHints
from formlets.io.reading.readers import apply_kind, assign_identifiers, read_source
from formlets.io.reading.selection import keep_largest
from formlets.io.reading.small_objects import SmallObjectFilter

if TYPE_CHECKING:
    from formlets.io.reading.label_table import LabelTable

Step = Callable[[Shapes], Shapes]
"""A function applied to each block. A command's own step has a string `identity` if it affects results."""


def process_source(
    source: Source, options: ReadOptions, hints: FormatHints, prefix_names: bool, steps: Sequence[Step]
) -> Iterator[Shapes]:
    """Run the workers' part of the pipeline on one source."""
    clean: Step = partial(clean_block, options=options, is_stored=source.is_store)
    if not source.is_store:
        clean = convert_to_format_errors()(clean)
    blocks = map(clean, read_source(source, options, hints))
    return run_source_steps((assign_identifiers(b, source, prefix_names) for b in blocks), options, steps)


def clean_block(shapes: Shapes, options: ReadOptions, is_stored: bool = False) -> Shapes:
    """Apply the options that concern single shapes, and repair them. Stored shapes were repaired before."""
    if options.y_axis:
        shapes = shapes.with_columns(y_down=options.y_axis == "down")
    if options.explicit_pixel_size:
        shapes = cleaning.apply_pixel_size(shapes, options.explicit_pixel_size)
    if options.kind:
        shapes = apply_kind(shapes, options.kind, is_stored)
    if options.keeps_gaps:
        shapes = shapes if shapes.has_stated_roles or is_stored else mark_open_curves(shapes)
    elif not is_stored or options.kind or shapes.has_flag("placeholders").any():
        shapes = cleaning.clean_shapes(shapes)
    if options.fill_holes:
        shapes = cleaning.fill_holes(shapes)
    return shapes


def run_source_steps(
    blocks: Iterable[Shapes], options: ReadOptions, steps: Sequence[Step]
) -> Iterator[Shapes]:
    """Apply `options.largest` and a command's own `steps` to the blocks of one source."""

    def run_steps(block: Shapes) -> Shapes:
        for step in steps:
            block = step(block)
        return block

    if options.keeps_images_whole:
        # The largest object is known only once its pieces are joined.
        joined = run_steps(Shapes.concat(blocks)).blocks()
        yield from keep_largest(joined) if options.largest else joined
    else:
        yield from map(run_steps, keep_largest(blocks) if options.largest else blocks)


class Pipeline:
    """The driver's steps and their state. They take each block of an input once, in order."""

    def __init__(self, where: str | None) -> None:
        self.small_object_filter = SmallObjectFilter()
        self.left_out: dict[str, int] = {}
        """Counts that are added to the next block."""
        self.unmatched: dict[str, Any] = {}
        self._names = NameRegistry()
        self._get_parents: Callable[[], ImagePairing] | None = None
        self._label_table: LabelTable | None = None
        self._condition = None if where is None else Condition(where)

    def apply(self, shapes: Shapes) -> Shapes:
        """Run the driver's steps on one block."""
        shapes = self.small_object_filter.apply(shapes).with_left_out(self.left_out)
        self.left_out = {}
        shapes = self._names.make_unique(shapes)
        if self._get_parents and len(shapes):
            shapes = join_parents(shapes, self._get_parents())
        if self._label_table:
            shapes = self._label_table.join(shapes)
        if self._condition:
            shapes = self._condition.select(shapes)
        return shapes

    def process_block(self, shapes: Shapes) -> tuple[Shapes, np.ndarray]:
        """Return the result of `apply`, and its row indices in `shapes`."""
        result = self.apply(shapes.with_labels({ROW_INDEX_LABEL: np.arange(len(shapes))}))
        return result, result.labels.pop(ROW_INDEX_LABEL)

    @property
    def processing_needs_points(self) -> bool:
        """Whether `apply` uses the shapes' geometry."""
        return bool(self._get_parents or (self._condition and self._condition.needs_points))

    def finish(self) -> None:
        """Run the checks that need the complete input, and set `unmatched`. Call after the last block."""
        if self._label_table:
            self.unmatched = {"unmatched": self._label_table.finish()}
        if self._condition:
            self._condition.finish()
