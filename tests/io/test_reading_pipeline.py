"""The order of the reading steps, and the subject of errors about secondary inputs."""

import pickle

import numpy as np
import pandas as pd
import pytest

from formlets import FormletsError, Shape
from formlets.core.options import ReadOptions
from formlets.io.read import label_input_errors, read_outlines
from formlets.io.reading.input import Input
from reference import L_SHAPE


def test_driver_renames_then_labels_then_selects():
    labels = pd.DataFrame({"name": ["a", "a#2", "b"], "dose": [0, 1, 2]})
    data = Input([Shape(name, [L_SHAPE]) for name in "aab"], ReadOptions(labels=labels, where="dose > 0"))
    [block] = data.get_memory_blocks()
    shapes, rows = data.process_block(block)
    assert (shapes.names, rows.tolist(), [*shapes.labels]) == (["a#2", "b"], [1, 2], ["dose"])
    assert shapes.left_out == {"shapes that do not meet the condition": 1}
    assert block.labels == {}


def test_row_index_is_not_listed_as_label():
    data = Input([L_SHAPE], ReadOptions(where="dose > 0"))
    data.process_block(*data.get_memory_blocks())
    with pytest.raises(FormletsError, match="the shapes have no labels"):
        data.finish()


def test_error_in_secondary_input_names_its_option():
    with pytest.raises(FormletsError, match=r"^The input has no shapes"):
        read_outlines(np.empty((0, 5, 2)), {})
    with pytest.raises(FormletsError, match=r"^prior has no shapes") as raised, label_input_errors("prior"):
        read_outlines(np.empty((0, 5, 2)), {})
    assert pickle.loads(pickle.dumps(raised.value)).message == "`prior` has no shapes."
