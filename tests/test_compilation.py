"""What is compiled, and what is kept."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxdp
from experiments.benchmarks import arrays, sides
from jaxdp._internal import compilation
from jaxdp.linear import SparseLU
from tests.reference import compilations


def corridor(size=700):
    """Its states are shuffled, so that only a sparse factorisation is quick near discount 1."""
    names = np.random.default_rng(0).permutation(size)
    successors = names[(names.argsort()[:, None, None] + [-1, 1]).clip(0, size - 1)]
    return arrays.from_successors(successors, [0.5, 0.5], np.eye(size)[:, :1])


@pytest.mark.slow
def test_a_sweep_takes_up_the_direct_solve_only_if_a_point_needs_it(monkeypatch):
    model, solve, calls = corridor(), SparseLU.solve, []
    monkeypatch.setattr(SparseLU, "solve", lambda *x: calls.append(x) or solve(*x))
    mdp = sides.as_mdp(model)

    def first(x):
        return {"value": jaxdp.solve(mdp, x).values[0]}

    with compilations() as seen:
        jaxdp.sweep(first, x=[0.5, 0.6])
    assert len(seen) == 1 and not calls
    with compilations() as seen:
        table = jaxdp.sweep(first, x=[0.5, 1 - 1e-7])
    assert len(seen) == 1 and calls
    np.testing.assert_allclose(table["value"][1], arrays.exact_values(model, 1 - 1e-7)[0], 1e-7)


def test_programs_are_freed_once_there_are_too_many(monkeypatch):
    def live():
        return len(jax.extend.backend.get_backend().live_executables())

    monkeypatch.setattr(compilation, "MAX_TRACES", 5)
    double, counts = compilation.compiled(lambda x: 2 * x), []
    for size in range(1, 30):
        assert np.asarray(double(np.ones(size))).sum() == 2 * size
        counts.append(live())
    assert max(counts) - min(counts) <= 6


def test_a_failure_in_compiled_code_is_not_logged_as_well(caplog):
    mdp = jaxdp.MDP.from_dense(np.ones((1, 1, 1)), np.ones((1, 1)))
    with np.testing.assert_raises_regex(Exception, "invalid setting"):
        jax.jit(lambda x: jaxdp.solve_finite(mdp, 1, x).values)(2.0).block_until_ready()
    assert not caplog.records


@pytest.mark.slow
def test_the_command_keeps_its_programs_in_the_users_cache(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}
    command = sys.executable, "-m", "jaxdp.cli", "solve", "forest", "--horizon", "2"
    kept = []
    for _ in range(2):
        subprocess.run(command, env=environment, check=True, capture_output=True)
        kept.append({path: path.stat().st_mtime_ns for path in tmp_path.rglob("*-cache")})
    assert kept[0] and kept[0] == kept[1]


def test_a_table_that_passes_through_a_compiled_function_is_not_copied():
    table = jax.device_put(np.arange(6.0).reshape(2, 3))
    doubled, same = compilation.compiled(lambda x, kept: (2 * x, {"kept": kept}))(table + 1, table)
    assert same["kept"] is table
    np.testing.assert_array_equal(doubled, 2 * np.arange(1, 7).reshape(2, 3))
