"""Units of length, and the size of a pixel."""

import math
import re
from typing import NamedTuple

_UNIT_PATTERNS = {
    "": r"pixels?|px|a\.?u\.?",
    "nm": "nm|nanomet(er|re)s?",
    # ImageJ spells the micro sign as an escape.
    "µm": r"(u|µ|μ|\\u00b5|\\u03bc)m|microns?|micromet(er|re)s?",
    "mm": "mm|millimet(er|re)s?",
    "cm": "cm|centimet(er|re)s?",
    "m": "m|met(er|re)s?",
    "inch": "in|inch|inches",
}
_NANOMETRES = {"nm": 1, "µm": 1e3, "mm": 1e6, "cm": 1e7, "inch": 2.54e7, "m": 1e9}
_NUMBER = r"(\d+\.?\d*(?:e[-+]?\d+)?|\.\d+)"
_PIXEL_SIZE = re.compile(rf"\s*{_NUMBER}\s*(?:[x×]\s*{_NUMBER})?\s*([^\W\d]*)\s*", re.I)
MILLIMETRES_PER_INCH = 25.4
UNNAMED_UNIT = "scaled"
"""The unit of coordinates that are calibrated in an unknown unit."""


def normalise_unit(text: str) -> str:
    """Return the standard symbol of a unit of length, or "" for pixels."""
    text = text.strip()
    return next((unit for unit, pattern in _UNIT_PATTERNS.items() if re.fullmatch(pattern, text, re.I)), text)


def convert_length(length: float, unit: str, target_unit: str) -> float:
    """Convert `length` from `unit` to `target_unit`. Return it unchanged if either unit is unknown."""
    sizes = [_NANOMETRES.get(normalise_unit(name)) for name in (unit, target_unit)]
    return length * (sizes[0] / sizes[1]) if sizes[0] and sizes[1] else length


class PixelSize(NamedTuple):
    """The width and height of a pixel."""

    width: float
    height: float
    unit: str = ""

    @classmethod
    def from_metadata(cls, width: float, height: float, unit: str) -> PixelSize | None:
        """Return the size, or None if it is invalid or uninformative. With no `unit`, keep only the ratio."""
        if not (0 < width < math.inf and 0 < height < math.inf):
            return None
        if unit := normalise_unit(unit):
            return cls(width, height, unit)
        return None if math.isclose(width, height, rel_tol=1e-3) else cls(1.0, height / width)

    @classmethod
    def parse(cls, text: str) -> PixelSize | None:
        """Parse "0.5", "0.5 µm", "0.5 × 0.25 µm" or "600 dpi". Return None for anything else."""
        if not (match := _PIXEL_SIZE.fullmatch(text)):
            return None
        width = float(match[1])
        height = float(match[2] or match[1])
        if not (0 < width < math.inf and 0 < height < math.inf):
            return None
        if match[3].lower() in ("dpi", "ppi"):
            return cls(MILLIMETRES_PER_INCH / width, MILLIMETRES_PER_INCH / height, "mm")
        return cls(width, height, normalise_unit(match[3]) or UNNAMED_UNIT * (width != 1))

    def __str__(self) -> str:
        sides = dict.fromkeys(f"{side:.9g}" for side in (self.width, self.height))
        return f"{' × '.join(sides)} {self.unit}".strip()
