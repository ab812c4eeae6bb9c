import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from wsod.structures.ridge import fit_ridge


@given(st.integers(1, 20), st.integers(1, 8), st.floats(0.01, 300))
def test_weights_match_scikit_learn(row_count, width, penalty):
    rng = np.random.default_rng(0)
    inputs, targets = rng.normal(size=(row_count, width)), rng.normal(size=(row_count, 2))
    expected = Ridge(penalty, fit_intercept=False).fit(inputs, targets).coef_.T
    weights = fit_ridge(torch.from_numpy(inputs), torch.from_numpy(targets), penalty)
    np.testing.assert_allclose(weights, expected, atol=1e-9)


def test_no_rows_give_zero_weights():
    assert fit_ridge(torch.zeros(0, 3), torch.zeros(0), 1).tolist() == [0, 0, 0]
