import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxdp.transitions.categorical import RaggedCategorical, draw

CHANCES = np.linspace(0, 1, 2001)
WEIGHT = st.one_of(st.just(0.0), st.floats(1e-12, 1.0))
draw_all = jax.jit(jax.vmap(draw, (0, None)))


@pytest.mark.parametrize(
    "size, bits", [(1, 64), (5, 64), (77, 64), (5, 32), (77, 32), (300, 64), (300, 32)]
)
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_even_chances_give_each_weight_its_share_and_a_zero_none(size, bits, data):
    weights = np.array(data.draw(st.lists(WEIGHT, min_size=size, max_size=size).filter(any)))
    with jax.enable_x64(bits == 64):
        drawn = np.asarray(draw_all(CHANCES, weights))
    assert np.all(weights[drawn] > 0)
    shares = np.bincount(drawn, minlength=size) / len(drawn)
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=2 / len(drawn))


def test_late_runs_keep_their_shares_in_32_bits():
    weights, rows = np.tile([1, 0, 1e-3, 2], 50_000), np.repeat(np.arange(0, 100_000, 2), 4)

    @jax.jit
    def last_run(weights, rows):
        runs = RaggedCategorical.of(weights, rows, 100_000)
        return runs.sums(), jax.vmap(runs.draw, (0, None))(CHANCES, 99_998)

    with jax.enable_x64(False):
        sums, places = jax.device_get(last_run(weights, rows))
    np.testing.assert_allclose(sums, np.tile([3.001, 0], 50_000), 1e-6)
    assert np.bincount(places - 199_996).tolist() == [667, 0, 1, 1333]
