"""Reference implementation of the paper's formulas on complex points, independent of the package."""

import numpy as np
import shapely

L_SHAPE = np.array([(0, 0), (4, 0), (4, 1), (1, 1), (1, 3), (0, 3)], float)
BASIS_NAMES = ["gabor", "gaussian", "spline", "oriented", "twisted"]


def as_z(xy):
    return np.asarray(xy, float) @ [1, 1j]


def as_xy(z):
    return np.stack([z.real, z.imag], axis=-1)


def compute_profile(name, u):
    if name == "spline":
        return np.where(u < 1, (1 - u) ** 2, 0)
    return 2 * np.pi * np.exp(-(u**2)) * (1 if name == "gaussian" else np.sinc(2 * u))


def compute_displacement(name, formlet, z):
    """Return the displacement of `z` at a relative gain of 1.

    A formlet is (x, y, scale, relative gain, direction, concentration).
    """
    x, y, scale, _, direction, concentration = formlet
    d = z - complex(x, y)
    lobe = np.exp(concentration * (np.cos(np.angle(d) - direction) - 1)) if name == "oriented" else 1
    twist = 1.8j if name == "twisted" and direction else 1
    return compute_profile(name, np.abs(d) / scale) * lobe * twist * d


def apply_formlets(name, formlets, z):
    for formlet in formlets:
        z = z + formlet[3] * compute_displacement(name, formlet, z)
    return z


def evaluate_curve(name, code, t):
    centre, cos, sin = as_z(code[0].reshape(3, 2))
    return apply_formlets(name, code[1:], centre + cos * np.cos(2 * np.pi * t) + sin * np.sin(2 * np.pi * t))


def make_random_code(basis, rng, count, gains=None, min_scale=0.03):
    """Return a code with formlets centred near the current curve. Default gains stay within the bounds."""
    code = np.array([[0, 0, 0.14, 0.01, -0.02, 0.1]])
    for _ in range(count):
        scale = min_scale * (0.3 / min_scale) ** rng.random()
        centre = evaluate_curve(basis.name, code, rng.random()) + 0.2 * scale * complex(*rng.normal(size=2))
        gain = rng.choice(gains) if gains else 0.8 * rng.uniform(basis.low, basis.high)
        lobe = (rng.uniform(0, 6.28), rng.uniform(0, 4)) if basis.oriented else (0, 0)
        lobe = (np.pi / 2 * rng.integers(2), 0) if basis.twisted else lobe
        code = np.vstack([code, [centre.real, centre.imag, scale, gain, *lobe]])
    return code


def compute_error(target, model):
    """Return the RMS distance between two (n_points, 2) rings, with `target` scaled to size 1."""
    a, b = shapely.LinearRing(target), shapely.LinearRing(model)

    def sample_line(line, count, phase):
        return shapely.line_interpolate_point(line, (np.arange(count) + phase) / count, normalized=True)

    squares = [shapely.distance(sample_line(p, 512, 0.5), q) ** 2 for p, q in ((a, b), (b, a))]
    return np.sqrt(np.mean(squares) / (64 * np.var(as_z(shapely.get_coordinates(sample_line(a, 128, 0))))))


def get_outer_ring(polygon):
    return np.array(polygon.exterior.coords[:-1])


def compute_overlap(first, second):
    return (first & second).area / (first | second).area


def make_comb(teeth):
    boxes = [shapely.box(2 * i, 0, 2 * i + 1, teeth) for i in range(teeth)]
    return get_outer_ring(shapely.union_all([*boxes, shapely.box(0, -1, 2 * teeth - 1, 0)]))


def compute_areas(shapes):
    """Return the area of each shape, computed by Shapely."""
    return [polygon.area for polygon in shapes.polygons()]
