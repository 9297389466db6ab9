"""Classify an image as a label image, a mask or a continuous-tone image, and segment it."""

import enum
from typing import NamedTuple

import numpy as np

from formlets.core.errors import BLANK_MESSAGE, AmbiguousFormatError, FormatError
from formlets.core.options import ReadOptions
from formlets.io.images.planes import Pixels
from formlets.kernels.geometry.contours import as_kernel_image
from formlets.kernels.geometry.pixel_statistics import Texture, measure_texture

_FULL_SCALE = (1, 255, 65535)
_SAMPLE_PIXELS = 1 << 20
_MASK_HINT = 'Pass `mask="labels"` if each value is an object, or else `mask="binary"`.'


class BlankImageError(FormatError):
    """An image contains no objects."""


class ImageType(enum.Enum):
    """The type of an image, inferred from its pixels alone."""

    BLANK = enum.auto()
    BINARY = enum.auto()
    """A mask, or a label image whose only label is a usual mask value (1, 255 or 65535)."""
    LABELS = enum.auto()
    CONTINUOUS_TONE = enum.auto()
    """An antialiased mask, a scan or a photograph."""


class Segmentation(NamedTuple):
    """Integer labels with background 0, or a boolean mask and the `level_set` that is positive inside it.

    `ids` maps each label to its original id, if the labels were renumbered.
    """

    labels: np.ndarray
    level_set: np.ndarray | None = None
    ids: np.ndarray | None = None
    is_auto_thresholded: bool = False


def detect_image_type(pixels: Pixels, options: ReadOptions) -> ImageType:
    """Classify an image as blank, binary, labels or continuous-tone."""
    values = _select_channels(pixels, options)
    if values.ndim == 3 and (values.dtype != np.uint8 or pixels.is_lossy):
        return ImageType.CONTINUOUS_TONE
    pixel_values = _pack_colours(values) if values.ndim == 3 else values
    low = pixel_values.min()
    high = pixel_values.max()
    if low == high:
        return ImageType.BLANK
    if pixels.is_labels:
        return ImageType.LABELS
    if pixels.is_lossy or (pixel_values.dtype.kind == "f" and (pixel_values != np.rint(pixel_values)).any()):
        return ImageType.CONTINUOUS_TONE
    is_grey = values.ndim == 2 and not _has_alpha(pixels.values)
    texture = _measure_texture(pixel_values, int(low), int(high))
    if not texture.pixels:
        is_label = is_grey and low == 0 and high not in _FULL_SCALE and not options.foreground
        return ImageType.LABELS if is_label and not _is_border_value(pixel_values, high) else ImageType.BINARY
    if is_grey:
        has_background = low == 0 and bool((_get_border_pixels(pixel_values) == 0).any())
        has_labels = _is_label_texture(texture, has_background, int(high))
    else:
        has_labels = values.ndim == 3 and _is_label_texture(texture, False, int(high))
        # A colour gradient changes in steps of 1 in each channel.
        has_labels = has_labels and not _is_shading(_measure_texture(values[..., 1], -1, 256))
    return ImageType.LABELS if has_labels else ImageType.CONTINUOUS_TONE


def _measure_texture(pixel_values: np.ndarray, low: int, high: int) -> Texture:
    if max(-low, high) < 2**31:
        return measure_texture(as_kernel_image(pixel_values), low, high)
    ranks = np.unique(pixel_values, return_inverse=True)[1]
    return measure_texture(as_kernel_image(ranks), 0, int(ranks.max()))


def _is_label_texture(texture: Texture, has_background: bool, high: int) -> bool:
    """Return whether `texture` shows constant-valued regions, rather than gradients or noise."""
    if texture.starts > max(8 * texture.values, 0.15 * texture.pixels):
        return False
    if has_background and high < 32:
        return True
    if texture.ramps <= 0.3 * texture.pixels:
        return has_background or not _is_shading(texture)
    is_each_connected = texture.starts <= min(1.2 * texture.values, texture.pixels / 5)
    if has_background and texture.values >= 8 and is_each_connected:
        raise AmbiguousFormatError(
            f"may be a label image of thin objects that touch, or have a soft edge. {_MASK_HINT}"
        )
    return False


def _is_shading(texture: Texture) -> bool:
    return texture.values > 8 and texture.unit_steps + texture.ramps > 0.6 * texture.pixels


def segment_image(
    pixels: Pixels,
    options: ReadOptions,
    content: str = "",
    foreground: str | None = None,
    allow_auto_threshold: bool = True,
) -> Segmentation:
    """Segment an image. `content` and `foreground` describe its stack; see `Plane`.

    If `allow_auto_threshold` is false, raise for a continuous-tone image unless `options.mask` is set.
    """
    values = _select_channels(pixels, options)
    if options.mask == "labels":
        return _segment_labels(values)
    if options.mask is None and options.threshold is None:
        image_type = detect_image_type(pixels, options)
        if (content, image_type) in (("labels", ImageType.CONTINUOUS_TONE), ("objects", ImageType.LABELS)):
            raise AmbiguousFormatError(
                f"is a stack of which only some planes look like label images. {_MASK_HINT}"
            )
        if image_type == ImageType.LABELS or (content == "labels" and not _has_alpha(pixels.values)):
            return _segment_labels(values)
    if pixels.is_inverted and values.ndim == 2:
        values = (np.iinfo(values.dtype).max if values.dtype.kind == "u" else 0) - values
    foreground = options.foreground or foreground
    if _has_alpha(pixels.values):
        return _apply_threshold(values, options.threshold, foreground or "light")
    if options.threshold is not None:
        return _apply_threshold(_compute_brightness(values), options.threshold, foreground)
    uses_colour = values.ndim == 3 and not foreground
    grey = _compute_border_colour_distance(values) if uses_colour else _compute_brightness(values)
    polarity = "light" if uses_colour else foreground
    if _is_mask(grey):
        return _apply_threshold(grey, None, polarity)
    if not allow_auto_threshold and not options.mask:
        raise AmbiguousFormatError(
            "is a continuous-tone image, among files that contain outlines or masks. Read it separately, "
            'or pass `mask="binary"` to segment it too.'
        )
    return _segment_continuous_tone(values, grey, options, polarity)


def _has_alpha(image: np.ndarray) -> bool:
    return image.ndim == 3 and image.shape[2] in (2, 4) and bool((image[..., -1] != image[0, 0, -1]).any())


def _is_grey(image: np.ndarray) -> bool:
    channels = range(1, 3 if image.shape[2] > 2 else 1)
    return all(np.array_equal(part[..., 0], part[..., c]) for part in (image[::16], image) for c in channels)


def _select_channels(pixels: Pixels, options: ReadOptions) -> np.ndarray:
    """Return the alpha channel if it varies, else one channel if the image is grey, else RGB."""
    image = pixels.values
    if image.dtype == bool:
        image = image.astype(np.uint8)
    elif image.dtype.kind == "f":
        image = np.nan_to_num(image)
    if image.ndim == 2:
        return image
    if _has_alpha(image) and options.mask != "labels":
        return image[..., -1]
    return image[..., 0] if _is_grey(image) else image[..., :3]


def _pack_colours(colours: np.ndarray) -> np.ndarray:
    red, green, blue = (colours[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def _compute_brightness(values: np.ndarray) -> np.ndarray:
    return values if values.ndim == 2 else values.mean(axis=2, dtype=np.float32)


def _compute_border_colour_distance(colours: np.ndarray) -> np.ndarray:
    background = np.median(_get_border_pixels(colours), axis=0).astype(np.float32)
    return np.maximum.reduce([np.abs(colours[..., channel] - background[channel]) for channel in range(3)])


def _get_border_pixels(image: np.ndarray) -> np.ndarray:
    return np.concatenate([image[0], image[-1], image[1:-1, 0], image[1:-1, -1]])


def _is_border_value(image: np.ndarray, value: int) -> bool:
    return bool((_get_border_pixels(image) == value).mean() > 0.9)


def move_background_to_zero(labels: np.ndarray, background: int) -> np.ndarray:
    """Swap the values `background` and 0 if `background` fills the border, in which case 0 is an object."""
    if background == 0 or not _is_border_value(labels, background):
        return labels
    return np.where(labels == background, 0, np.where(labels == 0, background, labels))


def _segment_labels(values: np.ndarray) -> Segmentation:
    if values.ndim == 2:
        corner = values[0, 0]
        is_background = corner in _FULL_SCALE and _is_border_value(values, corner) and corner == values.max()
        return as_segmentation(move_background_to_zero(values, corner) if is_background else values)
    if values.dtype != np.uint8:
        raise FormatError("has colours of over 8 bits, which cannot be labels.")
    packed = _pack_colours(values)
    colours, counts = np.unique(_get_border_pixels(packed), return_counts=True)
    numbered = _compress_label_values(np.where(packed == colours[counts.argmax()], 0, packed + 1))
    return numbered._replace(ids=np.array([f"#{value - 1:06x}" for value in numbered.ids]))  # type: ignore[union-attr]


def as_segmentation(labels: np.ndarray) -> Segmentation:
    """Wrap a label array. If its values overflow int32, renumber them and keep the originals in `ids`."""
    if labels.dtype.kind == "f" and (labels != np.rint(labels)).any():
        raise FormatError("has fractional values, which cannot be labels.")
    if labels.dtype.itemsize > 2 and max(-int(labels.min()), int(labels.max())) >= 2**31:
        return _compress_label_values(labels.astype(np.int64) if labels.dtype.kind == "f" else labels)
    return Segmentation(as_kernel_image(labels))


def _compress_label_values(labels: np.ndarray) -> Segmentation:
    is_first_of_run = np.append(True, labels.ravel()[1:] != labels.ravel()[:-1])
    values = np.unique(labels.ravel()[is_first_of_run])
    values = values[values != 0]
    numbers = np.where(labels == 0, 0, np.searchsorted(values, labels) + 1)
    return Segmentation(numbers.astype(np.int32), ids=np.insert(values, 0, 0))


def _is_mask(grey: np.ndarray) -> bool:
    """Return whether the background is at one end of the range and intermediate values are only edges."""
    low = float(grey.min())
    high = float(grey.max())
    margin = 0.08 * (high - low)
    sample = grey[:: grey.size // _SAMPLE_PIXELS + 1]
    light_count = np.count_nonzero(sample > (low + high) / 2)
    object_count = min(light_count, sample.size - light_count)
    at_ends = np.count_nonzero(sample <= low + margin / 8), np.count_nonzero(sample >= high - margin / 8)
    if max(at_ends) < (sample.size - object_count) / 2:
        return False
    rows, columns = np.nonzero((sample > low + margin) & (sample < high - margin))
    values = sample[rows, columns].astype(np.float32)
    is_flat = np.ones(len(values), bool)
    for down, right in ((3, 0), (0, 3)):
        neighbour_rows = np.minimum(rows + down, len(sample) - 1)
        neighbours = sample[neighbour_rows, np.minimum(columns + right, grey.shape[1] - 1)]
        is_flat &= np.abs(neighbours - values) < margin / 2
    return bool(np.count_nonzero(is_flat) <= 0.02 * object_count)


def _segment_continuous_tone(
    values: np.ndarray, grey: np.ndarray, options: ReadOptions, polarity: str | None
) -> Segmentation:
    from formlets.io.images.thresholding import NonUniformBackgroundError, NoObjectsError, compute_level_set

    try:
        level_set = compute_level_set(values, options.foreground)
    except NoObjectsError:
        raise BlankImageError("contains only background. For fainter objects, pass `threshold`.") from None
    except NonUniformBackgroundError:
        if options.mask:
            return _apply_threshold(grey, None, polarity)
        brightness = _compute_brightness(values)
        raise AmbiguousFormatError(
            "is not a mask, a label image, or an image of distinct objects on a uniform background. If one "
            "intensity separates the objects from the background, pass it as `threshold`: from "
            f"{brightness.min():g} to {brightness.max():g}."
        ) from None
    return Segmentation(level_set > 0, level_set, is_auto_thresholded=True)


def infer_foreground(is_light: np.ndarray) -> str | None:
    """Return "light" or "dark", the opposite of the mask's border, or None if the border is ambiguous."""
    light_fraction = _get_border_pixels(is_light).mean()
    corners = is_light[[0, 0, -1, -1], [0, -1, 0, -1]]
    if 0.4 < light_fraction < 0.6 or (corners != (light_fraction > 0.5)).all():
        return None
    return "dark" if light_fraction > 0.5 else "light"


def _apply_threshold(grey: np.ndarray, threshold: float | None, foreground: str | None) -> Segmentation:
    """Segment `grey` at `threshold`, or at the midpoint of its range if `threshold` is None."""
    low = grey.min()
    high = grey.max()
    if low == high:
        raise BlankImageError(f"{BLANK_MESSAGE}: every pixel is {low}.")
    level_set = None
    if threshold is not None or ((grey != low) & (grey != high)).any():
        level = (float(low) + float(high)) / 2 if threshold is None else threshold
        if not low <= level < high:
            raise BlankImageError(
                f"{BLANK_MESSAGE} at the threshold {level:g}: its values run from {low:g} to {high:g}."
            )
        level_set = grey.astype(np.float32) - np.float32(level)
    is_light = grey > low if level_set is None else level_set > 0
    if not (foreground := foreground or infer_foreground(is_light)):
        raise AmbiguousFormatError(
            'has a border that is part dark, part light. Pass `foreground="light"` or `foreground="dark"`.'
        )
    if foreground == "light":
        return Segmentation(is_light, level_set)
    return Segmentation(~is_light, None if level_set is None else -level_set)
