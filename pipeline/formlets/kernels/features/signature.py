"""The signature: a fixed-length summary of an outline's signals, which needs no alignment."""

import itertools

import numpy as np
from scipy import fft

from formlets.kernels.features.sampling import POINTS
from formlets.kernels.features.signals import LEVELS, SIGNALS
from formlets.kernels.jit import compile_kernel
from formlets.kernels.linalg import allocate_zeros, compute_gram_matrix, compute_padded_size
from formlets.kernels.simd import LANES, load, reduce_sum, store

_PERCENTILES = (0, 2, 8, 20, 35, 50, 65, 80, 92, 98, 100)
_BAND_EDGES = (1, 2, 3, 4, 5, 7, 10, 16, 26, 42, 68, 128, 257)
_PERIODIC = ("turning2", "turning8", "turning32", "thickness", "radius")
"""The signals whose power is computed in bands of harmonics."""
_PAIRS = tuple(itertools.combinations(range(len(SIGNALS)), 2))
_BANDS = [
    str(low) if high == low + 1 else f"{low}to{high - 1}" for low, high in itertools.pairwise(_BAND_EDGES)
]
OUTLINE_COLUMNS = (
    *(f"length_smoothed{level}" for level in range(LEVELS)),
    *(f"{signal}_p{percentile}" for signal in SIGNALS for percentile in _PERCENTILES),
    *(f"{signal}_harmonic{band}" for signal in _PERIODIC for band in _BANDS),
    *(f"{SIGNALS[first]}_with_{SIGNALS[second]}" for first, second in _PAIRS),
)

_PERIODIC_ROWS = [SIGNALS.index(signal) for signal in _PERIODIC]
_FIRSTS, _SECONDS = np.transpose(_PAIRS)
_TURNING_SIGNAL_COUNT = 8
_FINE_SIGNAL_COUNT = 3
"""Number of leading signals that vary between adjacent points. The others can be subsampled."""


def summarise_signals(signals: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return a float32 row of the `OUTLINE_COLUMNS` for each outline.

    Roots compress the dynamic range of the values. Each root has an offset, so that it is smooth at 0.
    """
    count = len(signals)
    fine = _compute_percentiles(signals[:, :_FINE_SIGNAL_COUNT])
    percentiles = np.hstack([fine, _compute_percentiles(signals[:, _FINE_SIGNAL_COUNT:, ::2])])
    turning = percentiles[:, :_TURNING_SIGNAL_COUNT]
    turning /= np.sqrt(np.abs(turning) + np.float32(0.01))

    spectra = fft.rfft(signals[:, _PERIODIC_ROWS], norm="forward")
    power = np.empty((count, len(_PERIODIC), len(_BANDS)), np.float32)
    _compute_band_power(spectra, power)
    amplitudes = np.sqrt(np.sqrt(power + np.float32(1e-7)))

    padded_size = compute_padded_size(len(SIGNALS))
    covariances = np.zeros((count, padded_size, padded_size), np.float32)
    _compute_covariances(signals, allocate_zeros(padded_size, POINTS), covariances)
    # The epsilon gives a nearly constant signal, as on a disc, a correlation near 0.
    deviations = np.sqrt(covariances.diagonal(axis1=1, axis2=2) + np.float32(1e-5))
    correlations = covariances[:, _FIRSTS, _SECONDS] / (deviations[:, _FIRSTS] * deviations[:, _SECONDS])

    parts = np.log(lengths), percentiles.reshape(count, -1), amplitudes.reshape(count, -1), correlations
    return np.concatenate(parts, axis=1)


def _compute_percentiles(signals: np.ndarray) -> np.ndarray:
    ranks = np.rint(np.multiply(_PERCENTILES, (signals.shape[2] - 1) / 100)).astype(int)
    return np.sort(signals, axis=2)[:, :, ranks]


@compile_kernel
def _compute_band_power(spectra: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        for signal in range(out.shape[1]):
            for band in range(out.shape[2]):
                power = np.float32(0)
                for harmonic in range(_BAND_EDGES[band], _BAND_EDGES[band + 1]):
                    term = spectra[row, signal, harmonic]
                    power += term.real * term.real + term.imag * term.imag
                out[row, signal, band] = power


@compile_kernel
def _compute_covariances(signals: np.ndarray, centred: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(signals)):
        for signal in range(signals.shape[1]):
            values = signals[row, signal]
            sums = load(values, 0, LANES)
            for point in range(LANES, POINTS, LANES):
                sums = sums + load(values, point, LANES)
            mean = reduce_sum(sums) / POINTS
            for point in range(0, POINTS, LANES):
                store(centred[signal], point, (load(values, point, LANES) - mean) * POINTS**-0.5)
        compute_gram_matrix(centred, signals.shape[1], centred.shape[1], out[row])
