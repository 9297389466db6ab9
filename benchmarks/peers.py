"""The tasks of features.py done with other libraries, from file to file, in the directory that it prepares.

No peer validates or repairs an outline, or prevents self-intersection.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pyefd
import shapely
import svgelements
from ktch.harmonic import EllipticFourierAnalysis
from ktch.io import read_tps, write_tps
from matplotlib.figure import Figure
from PIL import Image, ImageDraw
from scipy import ndimage
from skimage import io, measure, morphology, segmentation
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline

_HARMONICS = 33
_POINTS = 128
_fitted = {}


def read_table():
    table = pd.read_csv("in.csv")
    return np.split(table[["x", "y"]].to_numpy(), np.flatnonzero(np.diff(table["name"])) + 1)


def _write_table(outlines):
    xy = np.concatenate(outlines)
    names = np.repeat(np.arange(len(outlines)), [*map(len, outlines)])
    pd.DataFrame({"name": names, "x": xy[:, 0], "y": xy[:, 1]}).to_csv("peer.csv", index=False)


def to_tps():
    # Scale to pixels, since ktch cannot read the exponents that it writes for small numbers.
    write_tps("peer.tps", [500 + 100 * xy for xy in read_table()])


def from_tps():
    return read_tps("peer.tps")


def to_svg():
    paths = (polygon.svg() for polygon in map(shapely.Polygon, read_table()))
    Path("peer.svg").write_text(f'<svg xmlns="http://www.w3.org/2000/svg">{"".join(paths)}</svg>')


def from_svg():
    paths = svgelements.SVG.parse("peer.svg").elements(lambda element: isinstance(element, svgelements.Path))
    return [np.array([(point.x, point.y) for point in path.as_points()]) for path in paths]


def _draw_mask(xy, side):
    image = Image.new("L", (side, side))
    pixels = (xy - xy.min(axis=0)) / np.ptp(xy, axis=0).max() * (side - 8) + 4
    ImageDraw.Draw(image).polygon(pixels.ravel().tolist(), 255)
    return image


def to_masks():
    Path("peer.masks").mkdir()
    for i, xy in enumerate(read_table()):
        _draw_mask(xy, 512).save(f"peer.masks/{i}.png")


def from_masks():
    return [measure.find_contours(io.imread(path), 127) for path in Path("peer.masks").iterdir()]


def to_fourier():
    closed = (np.vstack([xy, xy[:1]]) for xy in read_table())
    np.save("peer.npy", [pyefd.elliptic_fourier_descriptors(xy, _HARMONICS) for xy in closed])


def from_fourier():
    _write_table([pyefd.reconstruct_contour(terms, num_points=300) for terms in np.load("peer.npy")])


def fit_fourier_model():
    _fitted["model"] = make_pipeline(EllipticFourierAnalysis(), PCA(0.98)).fit(read_table())


def fit_level_sets():
    masks = (np.asarray(_draw_mask(xy, 64)) > 0 for xy in read_table())
    fields = [ndimage.distance_transform_edt(~mask) - ndimage.distance_transform_edt(mask) for mask in masks]
    return PCA(0.98).fit(np.reshape(fields, (len(fields), -1)))


def project_outlines():
    scores = _fitted["model"].transform(read_table())
    pd.DataFrame(scores).to_csv("peer.scores.csv")
    return scores


def _from_scores(scores):
    fourier, pca = _fitted["model"]
    _write_table(fourier.inverse_transform(pca.inverse_transform(scores), t_num=_POINTS))


def reconstruct_outlines():
    _from_scores(_fitted["model"].transform(read_table()))


def sample_outlines():
    pca = _fitted["model"][-1]
    _from_scores(
        np.random.default_rng(0).normal(0, pca.explained_variance_**0.5, (pca.n_samples_, pca.n_components_))
    )


def measure_polygons():
    """Write five of the basic measures."""
    polygons = [*map(shapely.Polygon, read_table())]
    hulls = shapely.convex_hull(polygons)
    columns = {"area": shapely.area(polygons), "perimeter": shapely.length(polygons)}
    columns |= {"convex_area": shapely.area(hulls), "convex_perimeter": shapely.length(hulls)}
    pd.DataFrame(columns | {"radius": shapely.minimum_bounding_radius(polygons)}).to_csv("peer.csv")


def classify_outlines():
    """Cross-validate linear discriminants on the principal components of Fourier descriptors."""
    groups = pd.read_csv("in.csv").groupby("name", sort=False)["group"].first()
    scores = make_pipeline(EllipticFourierAnalysis(), PCA(0.98)).fit_transform(read_table())
    return scores, groups, cross_val_predict(LinearDiscriminantAnalysis(), scores, groups, cv=3)


def analyse_outlines():
    """Measure, classify and draw one figure, without tests, maps or a report."""
    measure_polygons()
    scores, groups, _ = classify_outlines()
    figure = Figure()
    figure.subplots().scatter(scores[:, 0], scores[:, -1], c=groups.factorize()[0])
    figure.savefig("peer.figure.svg")


def close_behind_bar():
    """Apply a morphological closing within the bar and trace contours, without encoding."""
    bar = io.imread("bar.png") > 0
    for path in Path("behind").iterdir():
        mask = io.imread(path) > 0
        closed = morphology.isotropic_closing(mask, 12)
        measure.find_contours(mask | (closed & bar))


def segment_chan_vese():
    for path in Path("pictures").iterdir():
        measure.find_contours(segmentation.chan_vese(io.imread(path), mu=0.1, tol=0, max_num_iter=200))
