"""Synthetic populations with known ground-truth correspondence."""

import numpy as np

from formlets import Shape
from reference import as_z

ANGLES = 2 * np.pi * np.arange(360) / 360
FINGER_ANGLES = np.array([0.0, 1.0, 2.4, 4.2])


def make_paws(rng, count):
    """Return complex outlines with four fingers of random lengths, and their finger tips."""
    centres = FINGER_ANGLES + rng.normal(0, 0.08, (count, 4))
    lengths = np.array([1.4, 0.9, 1.1, 0.6]) * rng.uniform(0.6, 1.4, (count, 4))

    def evaluate_outline(angles):
        bumps = np.exp(40 * (np.cos(angles[:, None] - centres[..., None]) - 1))
        return (1 + (lengths[..., None] * bumps).sum(axis=1)) * np.exp(1j * angles)

    return evaluate_outline(np.tile(ANGLES, (count, 1))), evaluate_outline(centres)


def make_random_poses(rng, count):
    """Return a function that applies a different random similarity transform to each row of points."""
    factors = rng.uniform(20, 60, (count, 1)) * np.exp(2j * np.pi * rng.random((count, 1)))
    shifts = rng.uniform(0, 500, (count, 2)) @ [[1], [1j]]
    return lambda z: z * factors + shifts


def make_labelled_shapes(xy, **labels):
    """Return one shape per row of `xy`. Each label has one value per row."""
    return [
        Shape(str(row), [points], labels={name: values[row] for name, values in labels.items()})
        for row, points in enumerate(xy)
    ]


def get_complex_points(correspondence):
    return as_z(correspondence["points"].values)


def compute_landmark_errors(points, landmarks):
    """Return each landmark's distance, in radii, to the outline point with the smallest median distance."""
    dense = (
        points[..., None] + np.arange(8) / 8 * (np.roll(points, -1, axis=1) - points)[..., None]
    ).reshape(len(points), -1)
    distances = np.abs(dense[:, None] - landmarks[..., None]) / points.std(axis=1)[:, None, None]
    nearest_indices = np.median(distances, axis=0).argmin(axis=1)
    return distances[:, np.arange(len(nearest_indices)), nearest_indices]
