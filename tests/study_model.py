"""The labelled model that the tests of figures and of the report share."""

import numpy as np

import formlets


def fit_study_model(animals):
    """Fit a model with five labels: one has 11 groups, one has numbers, and two cannot be tested."""
    rng = np.random.default_rng(0)
    rows = np.arange(44)
    outlines = animals[1, ::4] * (1 + 0.04 * rng.normal(size=(len(rows), 1, 2))) + rng.normal(
        size=(len(rows), 64, 2)
    )
    outlines[rows % 2 == 1, :, 0] *= 1.3
    outlines[7, :, 1] *= 2.5
    labels = {
        "side": np.array(["left", "right"], object)[rows % 2],
        "dose": np.array([2, 10, 100])[rows % 3],
        "site": np.array([f"s{row % 11}" for row in rows], object),
        "same": np.full(len(rows), "x", object),
        "serial": np.array([f"n{row}" for row in rows], object),
    }
    return formlets.model.fit(formlets.read(outlines).with_labels(labels), kind="points", points=32, modes=4)
