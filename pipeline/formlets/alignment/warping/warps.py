"""Warps of the plane, in the user's coordinates."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from formlets.kernels.codec.basis import TWIST, Basis
from formlets.kernels.codec.formlet import CENTER_X, CENTER_Y, CONCENTRATION, DIRECTION, GAIN, SCALE
from formlets.kernels.codec.plane_warp import warp_plane
from formlets.kernels.codec.shifts import shift_points
from formlets.kernels.geometry.normalisation import from_plane


def apply_formlets(basis: Basis, formlets: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Apply `formlets` (..., COLUMNS) to complex `z` (..., points). Return the points and area factors."""
    parameters = np.moveaxis(formlets, -1, 0)[..., None]
    offsets = z - parameters[CENTER_X] - 1j * parameters[CENTER_Y]
    g, slope = basis.profile(np.maximum(np.abs(offsets), 1e-15) / parameters[SCALE])
    gain = parameters[GAIN]
    if basis.oriented:
        cosine = np.cos(np.angle(offsets) - parameters[DIRECTION])
        gain = gain * np.exp(parameters[CONCENTRATION] * (cosine - 1))
    if basis.twisted:
        gain = gain * np.where(parameters[DIRECTION], TWIST * 1j, 1)
    return z + gain * g * offsets, ((1 + gain * g) * np.conj(1 + gain * (g + slope))).real


class FormletChain(NamedTuple):
    """The formlets of a code."""

    basis: Basis
    code: np.ndarray

    def transform(self, xy: np.ndarray, inverse: bool = False) -> np.ndarray:
        return warp_plane(self.basis, self.code, xy, inverse)

    def compute_area_change(self, xy: np.ndarray) -> np.ndarray:
        z = xy @ [1, 1j]
        factor = np.ones(z.shape)
        for formlet in self.code[1:]:
            z, local_stretch = apply_formlets(self.basis, formlet, z)
            factor = factor * local_stretch.reshape(factor.shape)
        return factor


class ShiftChain(NamedTuple):
    """Local shifts, in the layout of `kernels.codec.shifts`."""

    shifts: np.ndarray

    def transform(self, xy: np.ndarray, inverse: bool = False) -> np.ndarray:
        return shift_points(self.shifts, xy, inverse)[0]

    def compute_area_change(self, xy: np.ndarray) -> np.ndarray:
        return shift_points(self.shifts, xy)[1]


def to_homogeneous_matrix(frame: np.ndarray) -> np.ndarray:
    """Return an affine map of shape (2, 3) as a 3 × 3 matrix, which can be composed and inverted."""
    return np.vstack([frame, [0, 0, 1]])


def _to_chain_plane(xy: Any, frame: np.ndarray) -> np.ndarray:
    return from_plane(np.asarray(xy, float), np.linalg.inv(to_homogeneous_matrix(frame))[:2])


@dataclass(frozen=True, eq=False)
class Warp:
    """A one-to-one map of the plane, as returned by `register` and `warp_of`.

    Call it on points of shape (..., 2).

    Attributes
    ----------
    chain : FormletChain or ShiftChain
        The local warps, which act in a normalised plane.
    source, target : ndarray of shape (2, 3)
        The affine maps from that plane to the source and target coordinates.

    Examples
    --------
    >>> import formlets, shapely
    >>> warp = formlets.register(shapely.box(0, 0, 2, 1), shapely.box(0, 0, 4, 2))
    >>> warp([1, 0.5]).round(1)
    array([2., 1.])
    """

    chain: FormletChain | ShiftChain
    source: np.ndarray
    target: np.ndarray

    def __call__(self, points: Any) -> np.ndarray:
        return from_plane(self.chain.transform(_to_chain_plane(points, self.source)), self.target)

    def inverse(self, points: Any) -> np.ndarray:
        """Apply the inverse warp to points.

        Parameters
        ----------
        points : array of shape (..., 2)
            Points after the warp.

        Returns
        -------
        ndarray of shape (..., 2)

        Examples
        --------
        >>> import formlets, numpy, shapely
        >>> warp = formlets.register(shapely.box(0, 0, 2, 1), shapely.box(0, 0, 4, 2))
        >>> warp.inverse([2, 1]).round(1)
        array([1. , 0.5])
        """
        return from_plane(self.chain.transform(_to_chain_plane(points, self.target), True), self.source)

    def area_change(self, points: Any) -> np.ndarray:
        """Return the factor by which the warp multiplies areas at each point.

        Parameters
        ----------
        points : array of shape (..., 2)
            Points before the warp.

        Returns
        -------
        ndarray of shape (...)

        Examples
        --------
        >>> import formlets, numpy, shapely
        >>> warp = formlets.register(shapely.box(0, 0, 2, 1), shapely.box(0, 0, 4, 2))
        >>> round(float(warp.area_change([1, 0.5])))
        4
        """
        factor = abs(np.linalg.det(self.target[:, :2]) / np.linalg.det(self.source[:, :2]))
        return factor * self.chain.compute_area_change(_to_chain_plane(points, self.source))

    def image(self, image: Any, inverse: bool = False, order: int = 1) -> np.ndarray:
        """Warp an image whose pixels are in the outlines' coordinates.

        Parameters
        ----------
        image : array of shape (rows, columns, ...)
            The image before the warp.
        inverse : bool
            Whether to apply the inverse warp.
        order : int
            The order of the interpolation. A label image needs 0.

        Returns
        -------
        ndarray of the image's shape

        Examples
        --------
        >>> import formlets, numpy, shapely
        >>> warp = formlets.register(shapely.box(0, 0, 2, 1), shapely.box(0, 0, 4, 2))
        >>> int(warp.image(numpy.pad(numpy.ones((1, 2)), (0, 4)), order=0).sum())
        8
        """
        image = np.asarray(image)
        centres = np.moveaxis(np.indices(image.shape[:2])[::-1], 0, -1) + 0.5
        return sample_image(image, (self if inverse else self.inverse)(centres), order)


def sample_image(image: np.ndarray, xy: np.ndarray, order: int = 1) -> np.ndarray:
    """Interpolate `image` (rows, columns, ...) at `xy` (..., 2). The first pixel's centre is (0.5, 0.5)."""
    from scipy import ndimage

    coordinates = np.moveaxis(xy - 0.5, -1, 0)[::-1]
    planes = np.moveaxis(image.reshape(*image.shape[:2], -1), -1, 0)
    values = [ndimage.map_coordinates(plane, coordinates, order=order, mode="nearest") for plane in planes]
    return np.stack(values, -1).reshape(xy.shape[:-1] + image.shape[2:])
