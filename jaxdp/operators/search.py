"""The maximum over very many actions, whose Q-values are computed a block at a time."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal import varying
from jaxdp._internal.arrays import largest, row_max, take
from jaxdp._internal.control import when
from jaxdp.model.axes import divide
from jaxdp.model.computed import Computed, Search
from jaxdp.operators.q_values import Options, whole_action
from jaxdp.transitions.blocks import map_blocks

type Best = tuple[Float[Array, " N"], Int[Array, " N"]]
type Score = Callable[[Int[Array, ""], Int[Array, ""]], Float[Array, ""]]

# Each level of the search takes every eighth state between those that it knows.
_RADIX = 8
_TILE_PAIRS = 2**22


def maximise(
    mdp: Computed,
    values: Float[Array, " S"] | None,
    discount: ArrayLike,
    avoided: Bool[Array, " S"] | None = None,
    options: Options | None = None,
) -> Best:
    """An unsound pair is worth +inf, so that no maximum passes over it.

    One that may lead to an `avoided` state is worth the lowest float, and beats a forbidden one.
    With `options`, each state comes once for every place along that axis of the actions.
    """
    first, lowest = mdp.transition.first, jnp.finfo(mdp.dtype).min
    ahead = None if values is None else mdp.transition.after_first(values)
    risky = None if avoided is None else mdp.transition.after_first(avoided.astype(mdp.dtype))

    def score(state: Int[Array, ""], action: Int[Array, ""]) -> Float[Array, ""]:
        if options is not None:
            state, option = divide(state, options[1])
            action = whole_action(options, option, action)
        q = paid = mdp.payoff(state, action)
        if ahead is not None:
            q += discount * first.expect_pair(ahead, state, action)
        if risky is not None:
            risk = first.expect_pair(risky, state, action)
            q = jnp.where((risk > 0) & jnp.isfinite(q), lowest, q)
        return jnp.where(paid == -np.inf, paid, jnp.where(jnp.isnan(q), np.inf, q))

    def slack(best: Float[Array, " N"]) -> Float[Array, ""]:
        size = largest(jnp.where(best <= lowest, 0, best))
        idle = (best.reshape(mdp.num_states, -1) == -np.inf).all(1).any()
        return jnp.where(
            idle, np.inf, mdp.rounding.slack(size if values is None else largest(values), size)
        )

    if options is None:
        return _maximise(score, mdp.search, mdp.terminal, slack)
    terminal = None if mdp.terminal is None else mdp.terminal.repeat(options[1])
    best, others = _maximise(score, _by_option(mdp.search, options), terminal, slack)
    return best, whole_action(options, lax.iota(np.int32, len(best)) % options[1], others)


def _by_option(search: Search, options: Options) -> Search:
    """The search in which an axis of the actions has become the last one of the states."""
    (outer, length, inner), count = search.actions, options[1]
    if options == search.actions:
        actions = outer, 1, inner
    elif options[0] * count <= outer:
        actions = outer // count, length, inner
    else:
        actions = outer, length, inner // count
    return search._replace(states=(*search.states[:2], search.states[2] * count), actions=actions)


def _maximise(
    score: Score, search: Search, terminal: Array | None, slack: Callable[[Array], Array]
) -> Best:
    count = math.prod(search.actions)

    def in_full(states: Int[Array, " N"]) -> Best:
        def best(state: Int[Array, ""]) -> tuple[Array, Array]:
            q = jax.vmap(score, (None, 0))(state, lax.iota(np.int32, count))
            # Fused with the maximum, the user's arithmetic would not be vectorised.
            top, action = row_max(lax.optimization_barrier(q)[None])
            return top[0], action[0]

        return map_blocks(best, states, max(1, count // 4))

    everywhere = lax.iota(np.int32, math.prod(search.states))
    if search.mode == "full":
        return in_full(everywhere)
    found = _bisect(score, search, terminal)
    if search.mode == "bisect":
        return found
    spread, live = search.spread(), True if terminal is None else ~terminal
    margin = slack(jnp.where(live, found[0], 0))
    bar = take(jnp.where(live, found[0], np.inf), spread) + margin
    beaten = in_full(jnp.asarray(spread))[0] > bar
    return when(beaten.any() | ~jnp.isfinite(margin), lambda: in_full(everywhere), found)


def work(search: Search) -> int:
    """In multiplications, of which a Q-value takes about eight."""
    if search.mode == "full":
        return 8 * search.pairs
    return 8 * _levels(search.states[1]) * _RADIX * search.pairs // search.states[1]


def _levels(size: int) -> int:
    return next(level for level in range(1, 32) if _RADIX**level >= size - 1)


def _bisect(score: Score, search: Search, terminal: Array | None) -> Best:
    """Divide and conquer: the best actions of two states bound those of the states between.

    All the states of a level go at once. The last level has far shorter ranges than the others.
    """
    (before, size, after), length = search.states, search.actions[1]
    groups = (np.arange(before)[:, None] * size * after + np.arange(after)).reshape(-1, 1)
    coarse = np.arange(0, size + _RADIX - 1, _RADIX).clip(max=size - 1)
    states = jnp.asarray(groups + after * coarse, np.int32)
    last, index = len(coarse) - 1, lax.iota(np.int32, len(coarse))

    def level(number: Int[Array, ""], known: tuple[Array, ...]) -> tuple[Array, ...]:
        stride = take(_RADIX ** np.arange(_levels(last + 1), dtype=np.int32)[::-1], number)
        left = index - index % (_RADIX * stride)
        low, high = known[0][:, left], known[1][:, jnp.minimum(left + _RADIX * stride, last)]
        wanted = ((index % stride == 0) | (index == last)) & (known[0] < known[1])
        best, actions = _between(score, search, states, low, high, wanted)
        # A state with nothing to choose says nothing about its neighbours.
        tells = (best > jnp.finfo(best.dtype).min) & (best < np.inf)
        tells &= True if terminal is None else ~take(terminal, states)
        chosen = actions // search.actions[2] % length
        return tuple(
            jnp.where(wanted, jnp.where(tells, chosen, bound), old)
            for bound, old in zip((low, high), known, strict=True)
        )

    unknown: tuple[Array, ...] = jnp.zeros_like(states), jnp.full_like(states, length - 1)
    lows, highs = varying.fori_loop(0, _levels(last + 1), level, unknown)
    left = jnp.minimum(lax.iota(np.int32, size) // _RADIX, max(last - 1, 0))
    every = jnp.asarray(groups, np.int32) + after * lax.iota(np.int32, size)
    found = _between(
        score, search, every, lows[:, left], highs[:, jnp.minimum(left + 1, last)], True
    )
    return jax.tree.map(lambda x: x.reshape(before, after, size).swapaxes(1, 2).ravel(), found)


def _between(
    score: Score,
    search: Search,
    states: Int[Array, "G N"],
    low: Int[Array, "G N"],
    high: Int[Array, "G N"],
    wanted: Bool[Array, "G N"] | bool,
) -> tuple[Float[Array, "G N"], Int[Array, "G N"]]:
    """Each wanted state's best action in its own range. Ranges are cut into pieces of one width."""
    (outer, length, inner), shape, count = search.actions, states.shape, states.size
    # Half of a typical range, if the best action runs through the whole axis.
    width = min(length, _RADIX * length // (2 * shape[1]) + 1)
    others = (np.arange(outer)[:, None] * length * inner + np.arange(inner)).ravel()
    tile = max(1, min(max(count // 2, 1024), _TILE_PAIRS // (width * len(others))))
    states, low, high = (
        x.ravel() for x in (states, jnp.minimum(low, high), jnp.maximum(low, high))
    )
    pieces = jnp.ravel(wanted) * ((high - low) // width + 1)
    ends, none = jnp.cumsum(pieces, dtype=np.int32), np.iinfo(np.int32).max

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        done, best, chosen = state
        passed = jnp.zeros(tile, np.int32).at[jnp.maximum(ends - done, 0)].add(1, mode="drop")
        owners = jnp.cumsum(passed, dtype=np.int32)
        own = jnp.minimum(owners, count - 1)
        first = take(low + width * (pieces - ends), own) + width * (done + lax.iota(np.int32, tile))
        first, last, at = lax.optimization_barrier((first, take(high, own), take(states, own)))
        places = jnp.minimum(first + lax.iota(np.int32, width)[:, None], last).clip(0)
        actions = (places * inner + others.astype(np.int32)[:, None, None]).reshape(-1, tile)
        q = lax.optimization_barrier(jax.vmap(jax.vmap(score), (None, 0))(at, actions))
        tops, rows = row_max(q.T)
        better = best.at[owners].max(tops, mode="drop")
        actions = jnp.take_along_axis(actions, rows[None], 0, mode="promise_in_bounds")[0]
        actions = jnp.where(tops == take(better, own), actions, none)
        chosen = jnp.where(better > best, none, chosen).at[owners].min(actions, mode="drop")
        return done + tile, better, chosen

    dtype = jax.eval_shape(score, *np.zeros(2, np.int32)).dtype
    first = jnp.int32(0), jnp.full(count, -np.inf, dtype), jnp.full(count, none, np.int32)
    _, best, chosen = varying.while_loop(lambda state: state[0] < ends[-1], advance, first)
    return best.reshape(shape), chosen.reshape(shape)
