"""Locating a model's shape in images. It needs the reference material in ../shared.

python benchmarks/locating.py [hands] [horses]
"""

import numpy as np
from PIL import Image
from skimage import filters, segmentation

import common
import formlets
from formlets.kernels.geometry.contours import rasterise_rings
from formlets.kernels.geometry.rings import as_xy

IMAGE_DIRECTORY = common.SHARED / "data/images/horses"
MASK_DIRECTORY = common.SHARED / "data/images/horse_masks"
SIDE = 256
BARS = {"as the background": 0, "grey": 0.5, "as the hand": 1}


def _compute_overlap(mask, truth):
    return (mask & truth).sum() / (mask | truth).sum()


def _render_hand_image(outline, bar, rng):
    """Return an image and true mask of a rotated hand, with a bar of width radius / 4 and noise of SD 0.5."""
    radius = rng.uniform(45, 70)
    centre = SIDE / 2 * (1 + 1j) + complex(*rng.uniform(-12, 12, 2))
    z = (outline - outline.mean()).conj() / outline.std() * radius * np.exp(2j * np.pi * rng.random())
    truth = rasterise_rings([as_xy(z + centre)], (SIDE, SIDE))
    rows, columns = np.indices(truth.shape)
    across = ((columns + 1j * rows - centre) * np.exp(2j * np.pi * rng.random())).real
    is_barred = np.abs(across - rng.uniform(-0.5, 0.5) * radius) < radius / 8
    return np.where(is_barred, bar, truth) + rng.normal(0, 0.5, truth.shape), truth


def _segment_chan_vese(image):
    mask = segmentation.chan_vese(image, mu=0.1, tol=0, max_num_iter=200)
    return mask if image[mask].mean() > image[~mask].mean() else ~mask


def _segment_otsu(image):
    smoothed = filters.gaussian(image, 2)
    return smoothed > filters.threshold_otsu(smoothed)


def run_hands():
    """Cross-validate in four folds of 30 training and 10 test hands."""
    common.print_heading("Hands in noise", "Bar", "Method", "Median overlap", "Least", "Seconds a picture")
    outlines = np.load(common.SHARED / "data/hands/outlines.npz")["outlines"].astype(float)
    folds = np.random.default_rng(0).permutation(len(outlines)) % 4
    models = [formlets.model.fit(outlines[folds != fold]) for fold in range(4)]
    for bar_name, bar in BARS.items():
        rng = np.random.default_rng(1)
        results = {}
        for outline, fold in zip(outlines @ [1, 1j], folds, strict=True):
            image, truth = _render_hand_image(outline, bar, rng)

            def locate_hand(image, model=models[fold]):
                return rasterise_rings(formlets.model.locate(model, image)[0].rings, image.shape)

            methods = {
                "`model locate`": locate_hand,
                "Chan-Vese": _segment_chan_vese,
                "Blur and Otsu": _segment_otsu,
            }
            for name, method in methods.items():
                seconds, mask = common.time_call(lambda method=method, image=image: method(image))
                results.setdefault(name, []).append((_compute_overlap(mask, truth), seconds))
        for name, rows in results.items():
            overlaps, seconds = np.transpose(rows)
            figures = np.median(overlaps), overlaps.min(), np.median(seconds)
            common.print_row(bar_name, name, *(f"{figure:.3f}" for figure in figures))


def _segment_grab_cut(image, low, high):
    import cv2

    # GrabCut needs some background outside the box.
    low = np.maximum(low, 1)
    labels = np.zeros(image.shape[:2], np.uint8)
    cv2.setRNGSeed(0)
    cv2.grabCut(image, labels, (*low, *(high - low)), None, None, 5, cv2.GC_INIT_WITH_RECT)
    return labels % 2 == 1


def _make_box(low, high):
    return np.array([low, (high[0], low[1]), high, (low[0], high[1])], float)


def _build_horse_methods(files, test_files):
    """Train on all files except `test_files`. Return the true masks, and each method as a function."""
    examples = formlets.read(
        [MASK_DIRECTORY / file.name for file in files if file not in test_files], largest=True
    )
    model = formlets.model.fit(examples)
    images = [np.array(Image.open(file).convert("RGB")) for file in test_files]
    truths = [
        np.array(Image.open(MASK_DIRECTORY / file.name).convert("L").resize(image.shape[1::-1])) > 127
        for file, image in zip(test_files, images, strict=True)
    ]
    bounds = [
        (xy.min(axis=0), xy.max(axis=0) + 1) for xy in (np.argwhere(truth)[:, ::-1] for truth in truths)
    ]
    boxes = {file.stem: _make_box(*corners) for file, corners in zip(test_files, bounds, strict=True)}
    upright = as_xy((model.mean_ @ [1, 1j] * np.exp(1j * model.dataset_["angle"].values).mean()).conj())
    unit_mean = (upright - upright.min(axis=0)) / np.ptp(upright, axis=0)
    learned = {"examples": examples, "images": IMAGE_DIRECTORY}
    cases = list(zip(images, bounds, strict=True))

    def locate_horses(**options):
        located = formlets.model.locate(model, test_files, workers=1, **options)
        return [
            rasterise_rings(shape.rings, truth.shape) for shape, truth in zip(located, truths, strict=True)
        ]

    return truths, {
        "`model locate` from the box, with `--examples`": lambda: locate_horses(start=boxes, **learned),
        "`model locate` from the box": lambda: locate_horses(start=boxes),
        "`model locate` with no box, with `--examples`": lambda: locate_horses(**learned),
        "The mean shape, stretched to the box": lambda: [
            rasterise_rings([low + unit_mean * (high - low)], image.shape[:2]) for image, (low, high) in cases
        ],
        "OpenCV's GrabCut from the box": lambda: [_segment_grab_cut(image, *box) for image, box in cases],
    }


def run_horses():
    """Cross-validate in three folds of 40 training and 20 test images."""
    common.print_heading(
        "Horses", "Method", "Mean overlap", "Median", "Least", "Under 0.7", "Seconds a picture"
    )
    files = sorted(IMAGE_DIRECTORY.glob("*.jpg"))
    results = {}
    for test_files in (files[fold::3] for fold in range(3)):
        truths, methods = _build_horse_methods(files, test_files)
        for name, method in methods.items():
            seconds, masks = common.time_call(method)
            results.setdefault(name, []).extend(
                (_compute_overlap(mask, truth), seconds / len(test_files), file.stem)
                for mask, truth, file in zip(masks, truths, test_files, strict=True)
            )
    for name, rows in results.items():
        overlaps, seconds, _ = zip(*rows, strict=True)
        figures = (f"{figure:.3f}" for figure in (np.mean(overlaps), np.median(overlaps), min(overlaps)))
        common.print_row(name, *figures, np.less(overlaps, 0.7).sum(), f"{np.mean(seconds):.2f}")
    worst = sorted(next(iter(results.values())))[:5]
    print("\nThe worst:", ", ".join(f"{stem} {overlap:.2f}" for overlap, _, stem in worst))


if __name__ == "__main__":
    common.run_selected_benchmarks(run_hands, run_horses)
