"""Colours and markers that are distinguishable with any common kind of colour blindness."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex

PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c8c8c")
"""Okabe and Ito's colours, with grey in place of their yellow, which is faint on white."""
BLUE, RED, GREEN = PALETTE[:3]
LIGHT_GREY = "#cfd6dd"
DARK_GREY = "#555555"
MARKERS = ("o", "^", "s", "D", "v", "P")
_DASHES = ("-", "--", ":", "-.")
_COLORMAP_END = 0.9
"""The end of the colormap is too pale on a white background."""


class Style(NamedTuple):
    """The colour, marker and line style of one group."""

    colour: str
    marker: str
    dashes: Any


def sample_colormap(count: int) -> list[str]:
    """Return `count` evenly spaced hex colours, from dark to light."""
    return [*map(to_hex, colormaps["viridis"](_COLORMAP_END * np.linspace(0, 1, count)))]


def make_group_styles(groups: np.ndarray) -> list[Style]:
    """Return a style for each of the ordered `groups`. More than 2 numeric groups use the colormap."""
    if groups.dtype.kind in "fiu" and len(groups) > 2:
        colours = sample_colormap(len(groups))
        return [Style(colour, MARKERS[index % len(MARKERS)], "-") for index, colour in enumerate(colours)]
    styles = []
    for cycle, index in (divmod(group, len(PALETTE)) for group in range(len(groups))):
        styles.append(Style(PALETTE[index], MARKERS[cycle % len(MARKERS)], _DASHES[cycle % len(_DASHES)]))
    return styles
