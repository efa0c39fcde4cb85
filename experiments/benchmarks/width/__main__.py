"""Time every function on every kind of model and through every interface, beside its best peer.

    python -m experiments.benchmarks.width --seed 1 > out/width.md
    python -m experiments.benchmarks.width --only "solve, banded" "queue, large"

A cell holds jaxdp's warm time for one answer, and in brackets how many times longer the fastest
peer takes whose answer agrees. Interfaces other than the eager call are timed at the medium size,
or with --everywhere at all three.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..protocol import ACCURACY, Job
from ..report import duration, header, line
from ..worker import timed, warm_time
from . import peers
from .models import KINDS, SHAPES, SIZES, Model

_FUNCTIONS = [
    "solve",
    "evaluate",
    "solve_soft",
    "solve_finite",
    "total reward",
    "solve_average",
    "q_values",
    "occupancy",
    "stationary_distribution",
    "simulate",
    "evaluate_finite",
    "evaluate_average",
    "distribution",
    "discounts",
    "entropic",
    "cvar",
    "budget",
]
_INTERFACES = "jit", "vmap", "sweep", "grad", "command"
_DISCOUNTS = 0.5, 0.95, 0.999999


class Cell(NamedTuple):
    function: str
    model: str
    size: str
    discount: float
    interface: str

    def matches(self, words: str) -> bool:
        return set(words.split(", ")) <= set(map(str, self))


def _cells(everywhere: bool) -> Iterator[Cell]:
    for size in SIZES:
        for kind in KINDS:
            for interface in ("eager", *_INTERFACES * (everywhere or size == "medium")):
                yield from (Cell(function, kind, size, 0.95, interface) for function in _FUNCTIONS)
        for shape in SHAPES:
            discounts = _DISCOUNTS[:2] + (0.999,) if shape == "float32" else _DISCOUNTS
            yield from (Cell("solve", shape, size, discount, "eager") for discount in discounts)


def _models(cells: list[Cell], seed: int) -> Iterator[tuple[Model, list[Cell]]]:
    for name, size in dict.fromkeys(cell[1:3] for cell in cells):
        make, sizes = SHAPES.get(name) or (KINDS[name], tuple(SIZES.values()))
        states = sizes[list(SIZES).index(size)]
        yield make(states, seed), [cell for cell in cells if cell[1:3] == (name, size)]


def _agrees(function: str, ours: np.ndarray, theirs: np.ndarray) -> bool:
    if function == "simulate":
        return abs(ours.mean() - theirs.mean()) < 6 * ours.std() / len(ours) ** 0.5
    share = 1e-3 if ours.dtype == np.float32 else 1e-7
    return abs(ours - theirs).max() <= max(2 * ACCURACY, share * abs(ours).max())


def _best_rival(cell: Cell, answer: Any, timings: list[peers.Timing]) -> peers.Timing | None:
    ours = np.asarray(answer)
    right = [x for x in timings if x.answer is None or _agrees(cell.function, ours, x.answer)]
    finished = [x for x in right if x.answer is not None]
    return min(finished or right, key=lambda timing: timing.seconds, default=None)


def _measure(cells: list[Cell], seed: int, limit: float) -> dict[Any, Any]:
    # The peers go first, since a process that has started JAX must not fork.
    peers.warm_up()
    timings = {
        key: peers.time_peers(key[0], model.arrays, key[3], limit)
        for model, own in _models(cells, seed)
        for key in dict.fromkeys(cell[:4] for cell in own)
    }
    import jax

    from .ours import call_through

    found: dict[Any, Any] = {}
    rivals: dict[Any, peers.Timing | None] = {}
    for model, own in _models(cells, seed):
        mdp, building = timed(model.build)
        found[*own[0][1:3], "build"] = duration(building)
        for cell in own:
            if not (way := call_through(cell.interface, cell.function, model, mdp, cell.discount)):
                continue
            answer, first = timed(way[0])
            # jaxdp drops its programs now and then, and that may fall on the second call.
            if cell.interface != "command" and first < 30:
                timed(way[0])
            seconds = (first if cell.interface == "command" else warm_time(Job(way[0]))) / way[1]
            if cell.interface == "eager":
                rivals[cell[:4]] = _best_rival(cell, answer, timings[cell[:4]])
                # A shape's later discounts find it compiled.
                if cell.model in KINDS or cell == own[0]:
                    found[cell[:4], "first"] = duration(first)
            found[cell] = duration(seconds)
            if cell.interface not in ("grad", "command") and (rival := rivals.get(cell[:4])):
                found[cell] += f" ({'>' * (rival.answer is None)}{rival.seconds / seconds:,.1f}×)"
                found[cell[:4], "peer"] = rival.name
                found[cell, "ratio"] = rival.seconds / seconds
            notes = (found.get((cell[:4], part), "") for part in ("peer", "first"))
            print(*cell, found[cell], *notes, sep=" | ", file=sys.stderr)
        jax.clear_caches()
    return found


def _summary(cells: list[Cell], found: dict[Any, Any]) -> Iterator[str]:
    """Of the cells that have a peer, and 1,000 states or more."""
    ratios = {x: found[x, "ratio"] for x in cells if x.size != "small" and (x, "ratio") in found}
    yield from header("function, cells, at 2× or more, slower, median, worst, where")
    for function in dict.fromkeys(cell.function for cell in ratios):
        own = {cell: ratio for cell, ratio in ratios.items() if cell.function == function}
        worst, every = min(own, key=own.__getitem__), np.array(list(own.values()))
        counts = len(own), sum(every >= 2), sum(every < 1)
        spread = f"{np.median(every):,.1f}×", f"{own[worst]:.2g}×"
        where = f"{worst.model}, {worst.size}, {worst.interface}"
        yield line([function, *map(str, counts), *spread, where])
    yield ""


def _tables(cells: list[Cell], found: dict[Any, Any]) -> Iterator[str]:
    def table(names: str, keys: Any, entries: Callable[..., list[Any]]) -> Iterator[str]:
        yield from header(names)
        for key in dict.fromkeys(keys):
            yield line([*map(str, key), *(found.get(entry, "") for entry in entries(*key))])
        yield ""

    def eager(function: str, model: str, discount: float) -> list[Any]:
        medium = function, model, "medium", discount
        sizes = [Cell(function, model, size, discount, "eager") for size in SIZES]
        return [*sizes, (medium, "peer"), (medium, "first")]

    yield from _summary(cells, found)
    sizes, kinds = ", ".join(SIZES), [cell for cell in cells if cell.model in KINDS]
    kinds.sort(key=lambda cell: _FUNCTIONS.index(cell.function))
    columns = f"{sizes}, peer at medium, first call at medium"
    yield from table(
        f"function, kind, {columns}", (x[:2] for x in kinds), lambda *key: eager(*key, 0.95)
    )
    yield from table(
        f"function, kind, size, {', '.join(_INTERFACES)}",
        (cell[:3] for cell in kinds if cell.interface != "eager"),
        lambda *key: [Cell(*key, 0.95, interface) for interface in _INTERFACES],
    )
    shapes = ((cell.model, cell.discount) for cell in cells if cell.model in SHAPES)
    yield from table(f"shape, discount, {columns}", shapes, lambda *key: eager("solve", *key))
    yield from table(
        f"building, {sizes}",
        ((cell.model,) for cell in cells),
        lambda model: [(model, size, "build") for size in SIZES],
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m experiments.benchmarks.width",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--only", nargs="+", help="cells that have all the words in any one of these lists")
    add("--everywhere", action="store_true", help="time every interface at every size")
    add("--seed", type=int, default=0, help="of the random models")
    add("--limit", type=float, default=3, help="seconds for one call of a peer (3)")
    given = parser.parse_args(arguments)
    cells = [x for x in _cells(given.everywhere) if any(map(x.matches, given.only or [x.size]))]
    if not cells:
        parser.error("no cell has those words")
    print(*_tables(cells, _measure(cells, given.seed, given.limit)), sep="\n")


if __name__ == "__main__":
    main()
