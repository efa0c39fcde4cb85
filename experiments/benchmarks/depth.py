"""How near each workload's backup comes to this machine's limits of memory and of arithmetic.

python -m experiments.benchmarks.depth [seed]
"""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

import jaxdp
from jaxdp import envs

from . import arrays, sides, structures
from .protocol import Job
from .report import duration, header, line
from .worker import timed, warm_time


class Workload(NamedTuple):
    name: str
    mdp: jaxdp.MDP
    call: Callable[[], Any]
    answers: int = 1


def _workloads(seed: int) -> Iterator[Workload]:
    def solved(name: str, mdp: jaxdp.MDP, discount: Any, **options: Any) -> Workload:
        call = functools.partial(jaxdp.solve, mdp, discount, **options)
        return Workload(name, mdp, call, np.size(discount))

    def averaged(name: str, mdp: jaxdp.MDP) -> Workload:
        return Workload(name, mdp, functools.partial(jaxdp.solve_average, mdp, tolerance=1e-4))

    def jacks_at(move_cost: Any, rent: Any, first: Any, second: Any) -> jaxdp.MDP:
        return envs.jacks_car_rental(move_cost=move_cost, rent=rent, requests=(first, second))

    jacks, dense = envs.jacks_car_rental(), sides.as_mdp(arrays.dense_random(1000, 10, seed))
    ends = {"move_cost": (0, 4), "rent": (5, 15), "first": (2, 5), "second": (2, 5)}
    axes = {name: np.linspace(*span, 8) for name, span in ends.items()}
    yield solved("jacks-single", jacks, 0.9)
    yield solved("jacks-discounts", jacks, np.linspace(0.5, 0.99, 1024))
    yield Workload(
        "jacks-parameters", jacks, lambda: jaxdp.sweep(jacks_at, discount=0.9, **axes), 8**4
    )
    yield solved("dense-0.9", dense, 0.9)
    yield solved("dense-discounts", dense, np.linspace(0.5, 0.99, 256))
    yield solved("sparse", sides.as_mdp(arrays.sparse_random(100_000, 5, 20, seed)), 0.99)
    yield solved("wide", sides.as_mdp(arrays.sparse_random(5000, 5, 600, seed)), 0.99)
    yield solved("grid-0.99", sides.as_mdp(arrays.grid(300, seed)), 0.99)
    yield solved("savings", envs.optimal_savings(), 0.98)
    yield averaged("hendrix", envs.hendrix(2, (7, 3), (14, 6)))
    yield solved("de-moor-ready", envs.de_moor(useful_life=4), 0.99, tolerance=1e-4)
    yield averaged("hendrix-huge", envs.hendrix(3, (7, 3), (20, 4)))
    for kind, (make, size, _) in structures.KINDS.items():
        structure = make(size, seed)
        call = structures.implicit(structure)["default"].call
        yield Workload(f"gradient-{kind}", structure.as_mdp(), call)
    yield solved("grid-huge, at a tenth", envs.corner_grid(size=1000, stay=0.2), 0.99)


def _seconds(call: Callable[[], Any]) -> float:
    timed(call)
    return warm_time(Job(call))


def limits() -> tuple[float, float]:
    """Bytes read and operations done in a second, by BLAS at its best of twenty tries."""
    wide, square = np.ones((2**14, 2**13)), np.ones((2048, 2048))
    reading, multiplying = (
        min(timed(call)[1] for _ in range(20))
        for call in (lambda: wide @ wide[0], lambda: square @ square)
    )
    return wide.nbytes / reading, 2 * len(square) ** 3 / multiplying


def multiplications(jaxpr: Jaxpr) -> int:
    """Those of floats, in a trace whose only loops are scans."""
    count = 0
    for equation in jaxpr.eqns:
        result, settings = equation.outvars[0].aval, equation.params
        count += settings.get("length", 1) * sum(map(multiplications, jaxprs_in_params(settings)))
        if equation.primitive.name == "dot_general":
            summed = settings["dimension_numbers"][0][0]
            count += result.size * math.prod(equation.invars[0].aval.shape[i] for i in summed)
        elif equation.primitive.name == "mul" and result.dtype.kind == "f":
            count += result.size
    return count


def _backup_seconds(mdp: jaxdp.MDP) -> float:
    """What one more step of value iteration costs, its bound included."""
    steps = functools.partial(jaxdp.solve, mdp, 0.99, method="value_iteration", throw=False)
    counts = 2, 8 if mdp.rewards.size > 10**6 else 40
    few, more = (functools.partial(steps, max_iterations=count) for count in counts)
    return (_seconds(more) - _seconds(few)) / int(more().iterations - few().iterations)


def main(seed: str = "0") -> None:
    bandwidth, peak = limits()
    print(f"BLAS reads memory at {bandwidth / 1e9:.0f} GB/s and does {peak / 1e9:.0f} GFLOP/s.\n")
    print(*header("row, model, one backup, of memory, of arithmetic, passes"), sep="\n")
    for name, mdp, call, answers in _workloads(int(seed)):
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(mdp.bare()))
        trace = jax.make_jaxpr(type(mdp.transition).expect)(mdp.transition, mdp.rewards[:, 0])
        operations = 2 * (multiplications(trace.jaxpr) + mdp.rewards.size)
        backup = _backup_seconds(mdp)
        shares = (f"{x / backup:.0%}" for x in (size / bandwidth, operations / peak))
        passes = f"{_seconds(call) / answers / backup:.3g}"
        print(line([name, f"{size / 1e6:,.4g} MB", duration(backup), *shares, passes]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
