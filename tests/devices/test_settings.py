"""Work runs on the devices and in the precision that the caller chose."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose

import jaxdp
from jaxdp import envs
from jaxdp._internal.chunks import in_parallel

pytestmark = pytest.mark.slow

RENTS = np.linspace(5, 12, 8)
SOLVERS = {
    "solve": lambda mdp: jaxdp.solve(mdp, 0.9).values[0],
    "soft": lambda mdp: jaxdp.solve_soft(mdp, 0.9, 0.5).values[0],
    "finite": lambda mdp: jaxdp.solve_finite(mdp, 3).values[0, 0],
    "average": lambda mdp: jaxdp.solve_average(mdp).gain[0],
}


def jack(rent):
    return envs.jacks_car_rental(rent=rent, max_cars=10)


def expected(name="solve"):
    return [SOLVERS[name](jack(rent)) for rent in RENTS]


@pytest.mark.parametrize("count", [4, 2])
def test_a_sweep_under_a_mesh(count):
    with jax.set_mesh(jax.make_mesh((count,), ("cards",), devices=jax.devices()[-count:])):
        table = jaxdp.sweep(jack, discount=0.9, rent=RENTS)
        batch = jaxdp.solve(jack(RENTS[0]), np.array([0.5, 0.9]))
    assert_allclose(table["values"][:, 0, 0], expected(), 1e-7)
    assert_allclose(batch.values[1, 0], expected()[0], 1e-7)


@pytest.mark.parametrize("name", SOLVERS)
def test_inside_a_default_shard_map(name):
    mesh, cards = Mesh(jax.devices(), "cards"), PartitionSpec("cards")
    each = jax.vmap(lambda rent: SOLVERS[name](jack(rent)))
    found = jax.jit(jax.shard_map(each, mesh=mesh, in_specs=cards, out_specs=cards))(RENTS)
    assert_allclose(found, expected(name), 1e-7)


@pytest.mark.parametrize("name", SOLVERS)
def test_vmap_over_an_explicitly_sharded_axis(name):
    with jax.set_mesh(jax.make_mesh((4,), ("cards",))):
        rents = jax.device_put(RENTS, PartitionSpec("cards"))
        found = jax.jit(jax.vmap(lambda rent: SOLVERS[name](jack(rent))))(rents)
    assert found.sharding.spec == PartitionSpec("cards")
    assert_allclose(found, expected(name), 1e-7)


def test_threads_keep_the_device_and_the_precision():
    last = jax.devices()[-1]
    with jax.default_device(last), jax.enable_x64(False):
        arrays = list(in_parallel(lambda _: jnp.ones(2), range(3)))
        table = jaxdp.sweep(lambda x: {"y": jnp.sin(x)}, x=RENTS)
        batch = jaxdp.solve(jack(10.0), np.array([0.5, 0.9]))
    assert {(x.device, x.dtype.name) for x in (*arrays, batch.values)} == {(last, "float32")}
    assert table["y"].dtype == np.float32
