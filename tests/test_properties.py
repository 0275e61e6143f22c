from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from pymc_scientist.base.layout import Layout, Slot
from pymc_scientist.numerics.ridge import Ridge
from pymc_scientist.numerics.weights import normalise, systematic_resample
from pymc_scientist.sequential.schedule import default_rounds, round_totals


@given(arrays(float, st.integers(1, 30), elements=st.floats(-1e4, 1e4)), st.integers(1, 200))
def test_resampling_is_within_one_of_expectation(log_weights, count):
    weights = normalise(log_weights)
    picks = systematic_resample(weights, count, np.random.default_rng(0))
    assert np.all(np.diff(picks) >= 0)
    assert np.all(abs(np.bincount(picks, minlength=len(weights)) - count * weights) < 1 + 1e-9)


@given(st.lists(array_shapes(min_dims=0, max_side=3), min_size=1, max_size=4))
def test_a_layout_loses_nothing(shapes):
    layout = Layout([Slot(f"v{k}", shape) for k, shape in enumerate(shapes)])
    matrix = np.arange(5.0 * layout.size).reshape(5, -1)
    assert np.array_equal(layout.as_matrix(layout.unpack(matrix)), matrix)
    assert len(set(layout.labels)) == layout.size


@given(st.integers(0, 1000))
def test_held_out_predictions_are_those_of_a_refit(seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(20, 3))
    targets = features @ np.ones((3, 1)) + 1e-4 * rng.normal(size=(20, 1))
    design = np.c_[np.ones(20), features]
    refit = design[0] @ np.linalg.lstsq(design[1:], targets[1:])[0]
    np.testing.assert_allclose(Ridge.fit(features, targets).held_out[0], refit, atol=1e-5)


@given(st.integers(30, 10**6), st.integers(1, 50))
def test_rounds_spend_the_whole_budget_and_none_is_tiny(budget, parameters):
    problem = SimpleNamespace(layout=SimpleNamespace(size=parameters), observed=[0], table=None)
    totals = round_totals(problem, budget, default_rounds(budget))
    assert totals[-1] == budget
    assert np.diff([0, *totals]).min() >= 14
