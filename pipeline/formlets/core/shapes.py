"""Shapes in memory: a table with one row for each shape."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely

from formlets.core import kinds
from formlets.core.errors import format_list
from formlets.core.geometry import CURVE, LANDMARKS, OUTLINE, Geometry
from formlets.core.labels import as_label_column, concatenate_columns, infer_label_types, make_missing_column
from formlets.core.schema import COLUMNS, TEXT
from formlets.kernels.geometry.repair import get_ring_vertices
from formlets.kernels.geometry.rings import Rings, compute_offsets, concatenate_ranges
from formlets.kernels.geometry.self_intersections import build_polygon

if TYPE_CHECKING:
    import pandas
    import xarray

ROLES = {"outlines": OUTLINE, "curves": CURVE, "landmarks": LANDMARKS}
"""The role of a ring, for each value of the option `kind`."""
IN_BINARY_MASK = "\0in a binary mask"
"""Internal label of objects that have no id, and so may be parts of one shape. The NUL avoids collisions."""
BLOCK_POINTS = 1 << 19
"""Approximate number of points in a block of shapes."""


def make_column(values: Any, length: int, dtype: Any = TEXT) -> np.ndarray:
    """Return a new array of `length` rows from a sequence, or by broadcasting a scalar."""
    array = np.empty(length, dtype)
    array[:] = values
    return array


def add_flags(*flags: str) -> str:
    """Merge comma-separated lists of flags into one list without duplicates."""
    return ",".join(dict.fromkeys(filter(None, ",".join(flags).split(","))))


def find_ring_parents(holes: Sequence[bool]) -> list[int]:
    """Return the ring index of each hole's part, and −1 for each part, for the rings of a clean shape."""
    parts = itertools.accumulate((0 if hole else index for index, hole in enumerate(holes)), max)
    return [part if hole else -1 for part, hole in zip(parts, holes, strict=True)]


@dataclass
class Shape:
    """One object: an outline with its holes and further parts, or a set of landmarks.

    Parameters
    ----------
    name : str
        The shape's name within its table.
    rings : list of ndarray of shape (points, 2)
        The main outline first. In a shape that was read, each part is followed by its holes.
    holes : list of bool, optional
        Whether each ring is a hole. By default none is.
    roles : list of str, optional
        Whether each ring is an "outline", an open "curve" or "landmarks". By default all are outlines.
    labels : dict, optional
        Numbers, booleans or text that describe the shape.
    unit : str
        The unit of the coordinates, if it is known.
    flags : str
        Comma-separated flags for repairs and warnings.
    message : str
        Why the shape cannot be used. It is empty for a usable shape.
    source : str
        The absolute path of the file that the shape came from.
    y_down : bool
        Whether the y axis points down, as in an image.
    id : str
        The shape's id or label value within its file.
    guessed : list of ndarray of bool, optional
        For each ring, a mask of the points that completion guessed. It is empty if there are none.

    Examples
    --------
    >>> import formlets
    >>> leaf = formlets.Shape("leaf", [[(0, 0), (4, 0), (0, 3)]], labels={"dose": 0.5})
    >>> formlets.read([leaf])["leaf"].labels
    {'dose': 0.5}
    """

    name: str
    rings: list[np.ndarray]
    holes: Sequence[bool] = ()
    roles: Sequence[str] = ()
    labels: Mapping[str, Any] = field(default_factory=dict)
    unit: str = ""
    flags: str = ""
    message: str = ""
    source: str = ""
    y_down: bool = False
    id: str = ""
    guessed: Sequence[np.ndarray] = ()

    @property
    def parents(self) -> list[int]:
        """For each hole the ring index of its part, and for each other ring −1."""
        return find_ring_parents(self.holes)

    @property
    def families(self) -> list[list[np.ndarray]]:
        """Each part's ring, followed by its holes."""
        starts = [index for index, hole in enumerate(self.holes) if not hole]
        return [self.rings[start:stop] for start, stop in itertools.pairwise([*starts, len(self.rings)])]

    @classmethod
    def of_polygons(cls, name: str, polygons: Iterable[shapely.Polygon], **attributes: Any) -> Shape:
        """Make one shape whose parts are these Shapely polygons."""
        rings = [(ring, i > 0) for polygon in polygons for i, ring in enumerate(shapely.get_rings(polygon))]
        vertices = [get_ring_vertices(ring) for ring, _ in rings]
        return cls(name, vertices, [hole for _, hole in rings], **attributes)


@dataclass(frozen=True, repr=False, eq=False)
class _Annotations:
    """The fields that precede those of `Geometry` in the constructor of `Shapes`."""

    columns: dict[str, np.ndarray]
    labels: dict[str, np.ndarray]


@dataclass(frozen=True, repr=False, eq=False)
class Shapes(Geometry, _Annotations):
    """A table with one row for each shape, which is also a sequence of `Shape`. `formlets.read` makes one.

    Index it by a name or an integer for one `Shape`, or by a slice, a mask, or a list of names or integers
    for a smaller table.

    Attributes
    ----------
    columns : dict of ndarray
        The `name`, `source`, `id`, `y_down`, `unit`, `flags` and `message` of each shape.
    labels : dict of ndarray
        Each label's value for each shape. A missing number is NaN, and missing text is empty.
    rings : Rings
        The concatenated rings of all shapes. Every shape has at least one, which may be empty.
    ring_bounds : ndarray of int
        Shape i has the rings from ``ring_bounds[i]`` up to ``ring_bounds[i + 1]``.
    holes, roles : ndarray
        For each ring, whether it is a hole, and its role.
    guessed : ndarray of bool, or None
        For each point of `rings`, whether completion guessed it.
    left_out : Counter
        Counts of the input items that were skipped, such as specks and isolated points.
    has_stated_roles : bool
        Whether the file or the user specified `roles`. Plain lists of points do not specify them.

    Examples
    --------
    >>> import formlets
    >>> cells = formlets.read(formlets.sample("cells"))
    >>> len(cells), len(cells.labels["treatment"])
    (650, 650)
    >>> sorted(set(cells[cells.labels["line"] == "dunn"].labels["treatment"]))
    ['control', 'cytd', 'jasp']
    """

    left_out: Counter[str] = field(default_factory=Counter)
    has_stated_roles: bool = False

    @classmethod
    def build(
        cls,
        rings: Rings,
        ring_counts: Sequence[int] | np.ndarray | None = None,
        *,
        holes: Any = False,
        roles: Any = OUTLINE,
        labels: Mapping[str, np.ndarray] | None = None,
        **columns: Any,
    ) -> Shapes:
        """Build a table from arrays, or from scalars for all rows. By default each ring is one shape."""
        counts = np.ones(len(rings), int) if ring_counts is None else ring_counts
        return cls(
            columns={
                name: make_column(columns.get(name, spec.fill), len(counts), spec.dtype)
                for name, spec in COLUMNS.items()
            },
            labels=dict(labels or {}),
            rings=rings,
            ring_bounds=compute_offsets(counts),
            holes=make_column(holes, len(rings), bool),
            roles=make_column(roles, len(rings)),
        )

    @classmethod
    def without_rings(cls, count: int, labels: Mapping[str, np.ndarray], **columns: Any) -> Shapes:
        """Build a table of `count` shapes with one empty ring each, to hold only columns and labels."""
        return cls.build(Rings.from_counts(np.empty((0, 2)), np.zeros(count, int)), labels=labels, **columns)

    @classmethod
    def of(cls, shapes: Iterable[Shape], left_out: Mapping[str, int] | None = None) -> Shapes:
        """Build a table from `Shape` objects."""
        shapes = [shape if shape.rings else replace(shape, rings=[np.empty((0, 2))]) for shape in shapes]
        labels = {
            str(label): as_label_column([shape.labels.get(label) for shape in shapes])
            for label in dict.fromkeys(label for shape in shapes for label in shape.labels)
        }
        columns = {name: [getattr(shape, name) for shape in shapes] for name in COLUMNS}
        table = cls.build(
            Rings.from_arrays([ring for shape in shapes for ring in shape.rings]),
            [len(shape.rings) for shape in shapes],
            holes=[hole for shape in shapes for hole in shape.holes or [False] * len(shape.rings)],
            roles=[role for shape in shapes for role in shape.roles or [OUTLINE] * len(shape.rings)],
            labels=labels,
            **columns | {name: [*map(str, columns[name])] for name in ("name", "id", "source")},
        )
        guessed = None
        if any(shape.guessed for shape in shapes):
            masks = (s.guessed or [np.zeros(len(ring), bool) for ring in s.rings] for s in shapes)
            guessed = np.concatenate([*itertools.chain.from_iterable(masks)])
        return replace(table, guessed=guessed, left_out=+Counter(left_out or {}))

    @classmethod
    def concat(cls, blocks: Iterable[Shapes]) -> Shapes:
        """Concatenate tables. A label that a table lacks gets missing values in that table's rows."""
        blocks = list(blocks) or [cls.of([])]
        if len(blocks) == 1:
            return blocks[0]
        labels = dict.fromkeys(label for block in blocks for label in block.labels)
        points = np.concatenate([block.rings.xy for block in blocks])
        guessed = None
        if any(block.guessed is not None for block in blocks):
            guessed = np.concatenate([block.guessed_mask for block in blocks])
        return cls(
            columns={name: np.concatenate([block.columns[name] for block in blocks]) for name in COLUMNS},
            labels={name: concatenate_columns([block.label(name) for block in blocks]) for name in labels},
            rings=Rings.from_counts(points, np.concatenate([block.rings.counts for block in blocks])),
            ring_bounds=compute_offsets(np.concatenate([block.ring_counts for block in blocks])),
            holes=np.concatenate([block.holes for block in blocks]),
            roles=np.concatenate([block.roles for block in blocks]),
            guessed=guessed,
            left_out=sum((block.left_out for block in blocks), Counter()),
            has_stated_roles=all(block.has_stated_roles for block in blocks if len(block)),
        )

    @property
    def names(self) -> list[str]:
        """The name of each shape."""
        return self.columns["name"].tolist()

    @property
    def usable(self) -> np.ndarray:
        """A mask of the shapes that have not failed."""
        return self.columns["message"] == ""

    def label(self, name: str) -> np.ndarray:
        """Return a label's column, with missing values if these shapes lack the label."""
        return self.labels[name] if name in self.labels else make_missing_column(len(self))

    def has_flag(self, flag: str) -> np.ndarray:
        """Return a mask of the shapes that have `flag`."""
        return np.array([flag in flags and flag in flags.split(",") for flags in self.columns["flags"]], bool)

    def with_columns(self, **columns: Any) -> Shapes:
        """Return the same shapes with `columns` replaced, by arrays or by scalars for all rows."""
        changed = {name: make_column(v, len(self), COLUMNS[name].dtype) for name, v in columns.items()}
        return replace(self, columns=self.columns | changed)

    def with_labels(self, labels: Mapping[str, np.ndarray]) -> Shapes:
        """Return the same shapes with these labels added or replaced."""
        return replace(self, labels=self.labels | dict(labels)) if labels else self

    def with_roles(self, roles: Any) -> Shapes:
        """Return the same shapes with `roles` replaced, by one role per ring or one for all."""
        return replace(self, roles=make_column(roles, len(self.rings)))

    def with_stated_roles(self) -> Shapes:
        """Return the same shapes with `has_stated_roles` set, so that their roles are not inferred."""
        return replace(self, has_stated_roles=True)

    def with_typed_labels(self) -> Shapes:
        """Return the same shapes with each label's dtype inferred from this table alone."""
        return replace(self, labels=infer_label_types(self.labels, len(self)))

    def with_left_out(self, counts: Mapping[str, int]) -> Shapes:
        """Return the same shapes with `counts` added to `left_out`."""
        return replace(self, left_out=self.left_out + Counter(counts)) if counts else self

    def without_points(self) -> Shapes:
        """Return the columns and labels alone."""
        return replace(Shapes.without_rings(len(self), self.labels, **self.columns), left_out=self.left_out)

    def blocks(self, points: int = BLOCK_POINTS) -> Iterator[Shapes]:
        """Yield blocks of about `points` points. The first block holds the `left_out` counts."""
        cuts = (np.flatnonzero(np.diff(self.rings.offsets[self.main_rings] // points)) + 1).tolist()
        for start, stop in itertools.pairwise([0, *cuts, len(self)]):
            yield self[start:stop].with_left_out({} if start else self.left_out)

    def polygons(self) -> list[shapely.Polygon | shapely.MultiPolygon]:
        """Return each shape's outlines as a Shapely polygon, which is empty if it failed or has none."""
        is_closed = (self.roles == OUTLINE) & np.repeat(self.usable, self.ring_counts)
        polygons = []
        for start, stop in itertools.pairwise(self.ring_bounds.tolist()):
            # A shape's outlines come before its curves and landmarks.
            stop = start + int(is_closed[start:stop].sum())
            rings = [self.rings[index] for index in range(start, stop)]
            parents = find_ring_parents(self.holes[start:stop].tolist())
            polygons.append(build_polygon(rings, parents) if rings else shapely.Polygon())
        return polygons

    def to_xarray(self) -> "xarray.Dataset":
        """Return the table as a dataset along `outline`, which every function accepts as input."""
        from formlets.core.dataset_builder import build_dataset

        attributes = {"kind": kinds.SHAPES.name, "settings": {}, "left_out": dict(self.left_out)}
        return build_dataset(self.columns, self.labels, self, attributes)

    def to_pandas(self) -> "pandas.DataFrame":
        """Return the columns and labels as a data frame that is indexed by name."""
        table = self.to_xarray().drop_vars("geometry")
        return table.swap_dims(outline="name").reset_coords().to_pandas()  # type: ignore[return-value]

    @functools.cached_property
    def _rows_by_name(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.names)}

    def _get_row_index(self, name: str) -> int:
        if name not in self._rows_by_name:
            raise KeyError(f"There is no shape {name!r} among {format_list(self.names)}.")
        return self._rows_by_name[name]

    def _get_shape(self, row: int) -> Shape:
        start, stop = self.ring_bounds[row : row + 2].tolist()
        guessed: list[np.ndarray] = []
        if self.guessed is not None:
            offsets = self.rings.offsets[start : stop + 1]
            if self.guessed[offsets[0] : offsets[-1]].any():
                guessed = [self.guessed[first:last] for first, last in itertools.pairwise(offsets)]
        return Shape(
            rings=[self.rings[index] for index in range(start, stop)],
            holes=self.holes[start:stop].tolist(),
            roles=self.roles[start:stop].tolist(),
            labels={label: values.item(row) for label, values in self.labels.items()},
            guessed=guessed,
            **{name: values.item(row) for name, values in self.columns.items()},
        )

    def _take(self, rows: np.ndarray | slice) -> Shapes:
        columns = {name: values[rows] for name, values in self.columns.items()}
        labels = {name: values[rows] for name, values in self.labels.items()}
        table = replace(self, columns=columns, labels=labels, left_out=Counter())
        if isinstance(rows, np.ndarray):
            counts = self.ring_counts[rows]
            return table.select_rings(concatenate_ranges(self.ring_bounds[rows], counts), counts)
        # A slice of consecutive rows is a view of this table's points.
        bounds = self.ring_bounds[rows.start : rows.stop + 1]
        rings = slice(bounds[0], bounds[-1])
        points = slice(self.rings.offsets[rings.start], self.rings.offsets[rings.stop])
        return replace(
            table,
            rings=self.rings.slice_rings(rings.start, rings.stop),
            ring_bounds=bounds - bounds[0],
            holes=self.holes[rings],
            roles=self.roles[rings],
            guessed=None if self.guessed is None else self.guessed[points],
        )

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._get_shape(self._get_row_index(key))
        if isinstance(key, int | np.integer):
            return self._get_shape(range(len(self))[key])
        if isinstance(key, slice):
            rows = range(len(self))[key]
            is_consecutive = rows.step == 1 and len(rows) > 0
            return self._take(slice(rows.start, rows.stop) if is_consecutive else np.array(rows, int))
        indexer = np.asarray(key)
        if indexer.dtype.kind in "OTU" or not indexer.size:
            indexer = np.array([self._get_row_index(name) for name in indexer.tolist()], int)
        return self._take(np.arange(len(self))[indexer])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Stack the shapes as (shapes, points, 2), if each is one ring and all are of one length."""
        if len(self) != len(self.rings) or len(set(self.rings.counts.tolist())) > 1:
            raise ValueError(
                "The shapes do not all have one ring of equal length. Iterate over their `rings` instead."
            )
        return np.array(self.rings.xy.reshape(len(self), -1, 2), dtype)

    def __iter__(self) -> Iterator[Shape]:
        return map(self._get_shape, range(len(self)))

    def __repr__(self) -> str:
        labels = f"; labels {', '.join(self.labels)}" if self.labels else ""
        return f"<Shapes: {len(self):,} shapes, {len(self.rings):,} rings{labels}>"


def drop_rows(shapes: Shapes, mask: np.ndarray, reason: str) -> Shapes:
    """Return `shapes` without the rows in `mask`, which are counted in `left_out` under `reason`."""
    return shapes[~mask].with_left_out(shapes.left_out + Counter({reason: int(mask.sum())}))


def set_flag(flags: np.ndarray, flag: str, is_set: np.ndarray) -> np.ndarray:
    """Return a copy of `flags` with `flag` set where `is_set` is true, and cleared elsewhere."""
    flags = np.array(flags, object)
    for row in np.flatnonzero(is_set | np.array([flag in text for text in flags.tolist()], bool)).tolist():
        others = (word for word in flags[row].split(",") if word != flag)
        flags[row] = add_flags(*others, flag if is_set[row] else "")
    return flags


def add_guessed_label(shapes: Shapes) -> Shapes:
    """Add the label `guessed`, which lists the guessed points of each main outline as start:stop."""
    mask = shapes.guessed_mask
    texts = []
    for ring in shapes.main_rings.tolist():
        is_guessed = mask[slice(*shapes.rings.offsets[ring : ring + 2])]
        ranges = np.flatnonzero(np.diff(is_guessed, prepend=False, append=False)).reshape(-1, 2)
        texts.append(" ".join(f"{start}:{stop}" for start, stop in ranges))
    return shapes.with_labels({"guessed": np.array(texts, object)})
