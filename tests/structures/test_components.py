import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from wsod.structures.components import find_components


@given(st.integers(1, 20), st.integers(1, 20), st.floats(0, 1), st.integers(0, 5))
def test_components_match_scipy(height, width, threshold, min_area):
    heatmap = np.random.default_rng(0).random((height, width))
    labels, _ = ndimage.label(heatmap > threshold)
    expected = {
        (x.start, y.start, x.stop, y.stop): np.square(heatmap[labels == label]).sum()
        for label, (y, x) in enumerate(ndimage.find_objects(labels), 1)
        if (labels == label).sum() > min_area
    }
    components = find_components(heatmap, heatmap > threshold, min_area)
    indices = np.flatnonzero(components.masses)
    actual = {tuple(components.boxes[index]): components.masses[index] for index in indices}
    assert actual == pytest.approx(expected)
    assert set(components.labels.flat) - {0} == set(indices)
