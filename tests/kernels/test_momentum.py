import pytest
import torch
from helpers import assert_all_close, operators_called
from hypothesis import given
from hypothesis import strategies as st

from halfstep.kernels.momentum import norms_of, scaled_momentum_step

SIZES = st.lists(st.sampled_from([0, 1, 17, 2**15, 70_001]), min_size=1, max_size=4)


@given(SIZES)
def test_norms_equal_the_formula(build, sizes):
    torch.manual_seed(0)
    tensors = [torch.randn(size) for size in sizes]
    expected = torch.stack([each.double().square().sum().sqrt() for each in tensors])
    assert_all_close([norms_of(*tensors)], [expected], 1e-6)
    assert "halfstep::gradient_norms" in operators_called(lambda: norms_of(*tensors))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_an_overflow_shows_in_its_own_norm(build, value):
    tensors = torch.ones(3, 40_000)
    tensors[1, -1] = value
    assert norms_of(*tensors).isfinite().tolist() == [True, False, True]


@given(SIZES, st.booleans())
def test_the_step_equals_the_formula(build, sizes, is_strided):
    torch.manual_seed(0)
    state, factors = [[torch.randn(size, 2) for size in sizes] for _ in range(3)], torch.rand(len(sizes))
    weights, grads, momenta = ([each.clone() for each in own] for own in state)
    scaled_momentum_step(
        factors, weights, [g.T.contiguous().T if is_strided else g for g in grads], momenta, 0.9, 0.01, 0.5
    )
    expected = [0.9 * m + factor * g + 0.01 * w for factor, w, g, m in zip(factors, *state, strict=True)]
    expected += [w - 0.5 * m for w, m in zip(state[0], expected, strict=True)]
    torch.testing.assert_close(momenta + weights, expected)
    assert all(weight._version for weight in weights)
