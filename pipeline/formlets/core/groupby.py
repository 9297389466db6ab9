"""Group rows by label, and compute per-group means and moments."""

from collections.abc import Sequence

import numpy as np
import pandas
from scipy import sparse

from formlets.core.labels import as_text, is_missing
from formlets.core.names import make_natural_sort_key


def find_groups(columns: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted names of the observed value combinations, and each row's group index.

    Numbers sort by value and text in natural order (leaf2 before leaf10). With a single column, the names are
    its unconverted values.
    """
    table = pandas.DataFrame(dict(enumerate(map(_to_ordered, columns))))
    codes = table.groupby([*table.columns], observed=True, dropna=False).ngroup().to_numpy()
    first_rows = find_first_rows(codes)
    if len(columns) == 1:
        return columns[0][first_rows], codes
    texts = zip(*(as_text(values[first_rows]) for values in columns), strict=True)
    return np.array([" × ".join(combination) for combination in texts], object), codes


def find_first_rows(codes: np.ndarray) -> np.ndarray:
    """Return the first row of each group."""
    return np.unique(codes, return_index=True)[1]


def combine_labels(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Combine label columns into one, which is missing wherever any of them is."""
    if len(columns) == 1:
        return columns[0]
    names, codes = find_groups(columns)
    return np.where(np.any([is_missing(values) for values in columns], axis=0), "", names[codes])


def combine_codes(codes: Sequence[np.ndarray]) -> np.ndarray:
    """Return one integer code for each distinct combination of the arrays in `codes`."""
    return pandas.DataFrame(dict(enumerate(codes))).groupby([*range(len(codes))]).ngroup().to_numpy()


def _to_ordered(values: np.ndarray) -> np.ndarray | pandas.Categorical:
    if values.dtype != object:
        return values
    return pandas.Categorical(values, sorted(set(values), key=make_natural_sort_key), ordered=True)


def compute_group_means(rows: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Compute the mean row of each group. Every code from 0 to the maximum must occur."""
    return build_averaging_matrix(codes) @ rows


def build_averaging_matrix(codes: np.ndarray) -> sparse.csr_array:
    """Build the sparse (groups, rows) matrix that maps rows to their group means."""
    return sparse.csr_array((1 / np.bincount(codes)[codes], (codes, np.arange(len(codes)))))


def compute_group_moments(values: np.ndarray, codes: np.ndarray, count: int) -> np.ndarray:
    """Compute the count, sum and sum of squares of the finite values in each of `count` groups."""
    flat = values.reshape(len(codes), -1)
    is_finite = np.isfinite(flat)
    flat = np.where(is_finite, flat, 0)
    sums = pandas.DataFrame(np.hstack([is_finite, flat, flat**2])).groupby(codes).sum()
    sums = sums.reindex(range(count), fill_value=0).to_numpy()
    return sums.reshape(count, 3, *values.shape[1:]).swapaxes(0, 1)
