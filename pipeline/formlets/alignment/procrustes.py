"""Generalised Procrustes alignment of landmarks and outlines, as complex vectors with y up."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from formlets.alignment.arcs import Arcs
from formlets.core.errors import FormletsError, format_list
from formlets.core.options import ModelOptions
from formlets.core.shapes import LANDMARKS, OUTLINE, Shapes
from formlets.kernels.geometry.rings import Rings, as_xy

Pose = dict[str, np.ndarray]
"""For each shape, the values of `schema.POSE`."""
MIRROR_DISTANCE_RATIO = 0.6
"""A shape is flagged as mirrored if mirroring reduces its distance from the mean below this ratio."""
_MAX_ITERATIONS = 100
_ANGLE_WINDOW = np.pi / 4
_DIRECTION_COUNT = 72


class MatchedPoints(NamedTuple):
    """Corresponding points of shapes, as complex rows with y up.

    `mirrored` marks the rows that were mirrored, and `fits_mirrored` those that would clearly fit better if
    mirrored. `origins` are the centres to use if they differ from the row means; `sizes` are then the
    centroid sizes before sliding.
    """

    points: np.ndarray
    mirrored: np.ndarray
    fits_mirrored: np.ndarray
    origins: np.ndarray | None = None
    sizes: np.ndarray | None = None


def find_modelled_rings(shapes: Shapes, landmarks: bool) -> np.ndarray:
    """Return the index of each shape's landmarks or main outline, or −1 if it has none or has failed."""
    rings = np.where((shapes.roles[shapes.main_rings] == OUTLINE) | landmarks, shapes.main_rings, -1)
    if landmarks:
        landmark_rings = np.flatnonzero(shapes.roles == LANDMARKS)[::-1]
        rings[shapes.ring_owners[landmark_rings]] = landmark_rings
    return np.where(shapes.usable, rings, -1)


def require_count(shapes: Shapes, counts: np.ndarray, expected: int, description: str, remedy: str) -> None:
    """Raise unless each shape's entry in `counts` is `expected`, which `description` spells with its noun."""
    if len(rows := np.flatnonzero(counts != expected)):
        mismatches = format_list([f"{shapes.names[row]!r} has {counts[row]}" for row in rows[:5]], len(rows))
        raise FormletsError(
            f"Each shape needs {description}, but {mismatches}. Leave those out, or {remedy}."
        )


def are_mostly_landmarks(shapes: Shapes) -> bool:
    """Return whether most shapes are landmark configurations, in which case all are treated as such."""
    return bool(2 * (shapes.roles[shapes.main_rings] == LANDMARKS).sum() > len(shapes))


def get_main_arcs(shapes: Shapes, mirrored: np.ndarray | bool = False) -> Arcs:
    """Return the main outlines, with y up."""
    rings = shapes.rings if len(shapes) == len(shapes.rings) else shapes.rings.take(shapes.main_rings)
    return Arcs(rings, shapes.columns["y_down"] ^ mirrored)


def conjugate_rows(z: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `z` with the rows selected by `mask` conjugated (mirrored)."""
    return np.where(mask[:, None], z.conj(), z) if mask.any() else z


def _broadcast_pose(shapes: Shapes, pose: Pose) -> tuple[np.ndarray, Pose]:
    by_point = {name: np.repeat(values, shapes.point_counts) for name, values in pose.items()}
    return shapes.rings.xy.view(complex)[:, 0], by_point


def to_input_coordinates(shapes: Shapes, pose: Pose) -> Rings:
    """Return the rings of aligned shapes in their input coordinates."""
    z, pose = _broadcast_pose(shapes, pose)
    z = z * pose["zoom"] * np.exp(1j * pose["angle"])
    z = np.where(pose["mirrored"], z.conj(), z) + pose["center_x"] + 1j * pose["center_y"]
    return Rings(as_xy(np.where(pose["y_down"], z.conj(), z)), shapes.rings.offsets)


def to_aligned_coordinates(shapes: Shapes, pose: Pose) -> Rings:
    """Return all rings of `shapes` in aligned coordinates."""
    z, pose = _broadcast_pose(shapes, pose)
    z = np.where(pose["y_down"], z.conj(), z) - pose["center_x"] - 1j * pose["center_y"]
    z = np.where(pose["mirrored"], z.conj(), z) / (pose["zoom"] * np.exp(1j * pose["angle"]))
    return Rings(as_xy(z), shapes.rings.offsets)


def compute_row_norms(z: np.ndarray) -> np.ndarray:
    flat = np.ascontiguousarray(z).view(float)
    return np.sqrt(np.einsum("ij,ij->i", flat, flat))


def align_to_reference(
    z: np.ndarray,
    origins: np.ndarray,
    mirrored: np.ndarray,
    reference: np.ndarray,
    options: ModelOptions,
    unslid_sizes: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray, Pose]:
    """Return matched points aligned, their Riemannian distances from the reference, and their poses.

    As in geomorph, orthogonally projected shapes keep their scale from before sliding.
    """
    centred = z - origins[:, None]
    size = compute_row_norms(centred)
    reference_size = np.linalg.norm(reference)
    similarity = centred @ reference.conj() / reference_size
    distance = np.arccos(np.minimum(np.abs(similarity) / size, 1))
    scale_factor = (np.abs(similarity) if options.tangent else size) / reference_size
    if is_projected(options):
        scale_factor = size if unslid_sizes is None else unslid_sizes
    if options.align != "similarity":
        scale_factor = np.ones(len(z))
    angle = np.angle(similarity)
    if options.align == "none":
        centred = z
        origins = np.zeros_like(origins)
        angle = np.zeros(len(z))
    pose = {
        "center_x": origins.real,
        "center_y": np.where(mirrored, -origins.imag, origins.imag),
        "zoom": scale_factor,
        "angle": angle,
        "centroid_size": size,
    }
    aligned = centred * (np.exp(-1j * angle) / scale_factor)[:, None]
    if is_projected(options):
        pole = (reference - reference.mean()) / np.linalg.norm(reference - reference.mean())
        aligned += np.outer(1 - (aligned @ pole.conj()).real, pole)
    return aligned, distance, pose


def is_projected(options: ModelOptions) -> bool:
    """Return whether aligned shapes are projected orthogonally from the sphere onto the tangent space."""
    return options.tangent and options.projection == "orthogonal"


def project_onto_sphere(features: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Invert the orthogonal tangent projection of `features` (rows of x, y). `reference` has unit size."""
    squared_distances = ((features - reference) ** 2).sum(axis=1)
    return features - np.outer(1 - np.sqrt(np.maximum(1 - squared_distances, 0)), reference)


def detect_mirrored(z: np.ndarray, mean: np.ndarray, max_ratio: float = MIRROR_DISTANCE_RATIO) -> np.ndarray:
    """Return a mask of rows that mirroring brings below `max_ratio` of their distance from centred `mean`."""
    centred = z - z.mean(axis=1, keepdims=True)
    norms = compute_row_norms(centred) * np.linalg.norm(mean)
    return norms - np.abs(centred @ mean) < max_ratio**2 * (norms - np.abs(centred @ mean.conj()))


def find_central_row(descriptors: np.ndarray) -> int:
    return int(((descriptors - descriptors.mean(axis=0)) ** 2).sum(axis=1).argmin())


def compute_procrustes_mean(z: np.ndarray, options: ModelOptions) -> np.ndarray:
    """Return the Procrustes mean at unit size, with the majority's handedness if `options.reflect` is set.

    In 2-D the mean is the leading eigenvector of a Hermitian matrix. Only reflection requires iteration.
    """
    z = z - z.mean(axis=1, keepdims=True)
    z = z / compute_row_norms(z)[:, None] if options.align == "similarity" else z
    mean = z[find_central_row(np.abs(z))] if options.reflect else z[0]
    mirrored = None
    for _ in range(_MAX_ITERATIONS if options.reflect else 1):
        previous_mirrored = mirrored
        mirrored = (np.abs(z @ mean) > np.abs(z @ mean.conj())) & options.reflect
        mirrored ^= 2 * mirrored.sum() > len(z)
        if previous_mirrored is not None and (previous_mirrored == mirrored).all():
            break
        oriented = conjugate_rows(z, mirrored)
        if len(z) < z.shape[1]:
            mean = linalg.svd(oriented, full_matrices=False)[2][0]
        else:
            scatter = linalg.blas.zherk(1, oriented.T)
            mean = linalg.eigh(scatter, lower=False, subset_by_index=[z.shape[1] - 1] * 2)[1][:, 0]
    return mean * np.exp(1j * np.angle((oriented @ mean.conj()).sum()))


def compute_upright_rotation(mean: np.ndarray, angles: np.ndarray) -> complex:
    """Return the rotation that gives the centred `mean` the dominant orientation of the inputs.

    `angles` are the rotations from the mean to the inputs. If no orientation dominates, the major axis is
    aligned with x.
    """
    directions = np.exp(1j * angles) / compute_major_axis_rotation(mean)
    candidates = np.exp(2j * np.pi * np.arange(_DIRECTION_COUNT) / _DIRECTION_COUNT)
    cosines = (directions[:, None] * candidates.conj()).real
    is_near = cosines[:, np.exp(8 * cosines).sum(axis=0).argmax()] > np.cos(_ANGLE_WINDOW)
    # Uniform angles put a quarter in the window. The threshold is 3.5 standard deviations above that.
    if is_near.mean() <= min(0.25 + 1.5 / np.sqrt(len(angles)), 0.5):
        return compute_major_axis_rotation(mean)
    return complex(np.exp(1j * np.angle(np.exp(1j * angles[is_near]).sum())))


def compute_major_axis_rotation(mean: np.ndarray) -> complex:
    """Return the rotation that aligns a centred mean's major axis with the x axis."""
    rotation = np.exp(-0.5j * np.angle((mean**2).sum()))
    # A symmetric mean has zero skew along one axis, so the sign depends on the skew along both.
    return complex(rotation if (as_xy(mean * rotation) ** 3).sum(axis=0) @ [1, 0.7] >= 0 else -rotation)
