"""Memory leaks in serialisation."""

import tracemalloc

import numpy as np

import formlets
from formlets.core.spool import serialize_shapes


def test_serialised_geometry_is_released():
    ring = np.exp(2j * np.pi * np.arange(200) / 200)
    shapes = formlets.read(np.tile(np.c_[ring.real, ring.imag], (100, 1, 1)))
    size = len(serialize_shapes(shapes)[1])
    tracemalloc.start()
    try:
        for _ in range(10):
            serialize_shapes(shapes)
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert retained_bytes < size
