"""Limits on the unpacked size and the nesting depth of input files."""

from formlets.core.errors import FormatError

MAX_DEPTH = 100
MAX_UNPACKED_BYTES = 4 << 30
"""Maximum number of bytes of a file that may be in memory at once."""


def check_depth(depth: int, message_suffix: str = "") -> None:
    """Raise `FormatError` if `depth` exceeds `MAX_DEPTH`, appending `message_suffix` to the message."""
    if depth > MAX_DEPTH:
        raise FormatError(f"is nested over {MAX_DEPTH} levels deep, which is the limit{message_suffix}.")


def check_unpacked_size(size: int) -> None:
    """Raise `FormatError` if `size`, the bytes needed to read a file, exceeds `MAX_UNPACKED_BYTES`."""
    if size > MAX_UNPACKED_BYTES:
        raise FormatError(
            f"unpacks to {size / 2**30:,.1f} GiB; the limit is {MAX_UNPACKED_BYTES >> 30} GiB. Split it."
        )
