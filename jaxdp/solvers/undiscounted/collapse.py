"""Merge each end component into one state that may stop, so that no policy can linger in it.

Shapes stay fixed. Every move into a component goes to its root. The root heads a binary tree
of free jumps to the states that have a way out, and each of them may stop.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Real
lazy from scipy import sparse

from jaxdp._internal.arrays import pytree, row_any, sum_by, take
from jaxdp._internal.backends import to_device, xp
from jaxdp.model import MDP
from jaxdp.solvers.undiscounted.graph import Actions, Components, Graph, Pairs, States
from jaxdp.transitions import Transition
from jaxdp.transitions.base import follow

_STOP, _MOVE = -1, -2


@pytree
class _Merged(Transition):
    """The model's own actions, followed by jumps. A jump to `_STOP` ends the episode."""

    inner: Transition
    roots: Int[Array, " S"]
    jumps: Int[Array, "S 3"]

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape[0], self.inner.shape[1] + 3

    @property
    def work(self) -> int:
        return self.inner.work + 16 * self.inner.shape[0]

    def expect(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        moved = self.inner.expect(take(values, self.roots))
        return jnp.hstack([moved, _values_after(values, self.jumps)])

    def restrict(self, policy: Actions) -> _MergedChain:
        own = self.inner.shape[1]
        chain = self.inner.restrict(jnp.minimum(policy, own - 1))
        return _MergedChain(chain, self.roots, _chosen(self.jumps, policy - own))


@pytree
class _MergedChain(Transition):
    inner: Any
    roots: Int[Array, " S"]
    jumps: Int[Array, " S"]

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape

    @property
    def work(self) -> int:
        return self.inner.work + 8 * self.inner.shape[0]

    def expect(self, values: Float[Array, " S"]) -> Float[Array, "S 1"]:
        moved = self.inner.expect(take(values, self.roots))[:, 0]
        return jnp.where(self.jumps == _MOVE, moved, _values_after(values, self.jumps))[:, None]

    def for_many_sweeps(self) -> _MergedChain:
        return dataclasses.replace(self, inner=self.inner.for_many_sweeps())

    def mean_successors(self) -> Float[Array, ""] | float | None:
        return self.inner.mean_successors()

    def to_scipy(self, max_entries: float) -> sparse.csr_array | None:
        if (matrix := self.inner.to_scipy(max_entries)) is None:
            return None

        def pointers(targets: Any) -> Any:
            (rows,) = np.nonzero(targets >= 0)
            return sparse.csr_array((np.ones(len(rows)), (rows, targets[rows])), matrix.shape)

        moving = sparse.diags_array(1.0 * (self.jumps == _MOVE))
        return moving @ matrix @ pointers(self.roots) + pointers(self.jumps)


def _values_after(values: Float[Array, " S"], jumps: Int[Array, "..."]) -> Float[Array, "..."]:
    return jnp.where(jumps >= 0, take(values, jnp.maximum(jumps, 0)), 0)


def _chosen(jumps: Int[Array, "S 3"], choices: Actions) -> Int[Array, " S"]:
    """Each state's jump, where a negative choice is one of the model's own actions."""
    return xp.where(choices < 0, _MOVE, follow(jumps, xp.maximum(choices, 0))[:, 0])


class Collapsed(NamedTuple):
    mdp: MDP
    jumps: Int[Array, "S 3"]
    components: Components

    def values(self, merged: Real[Array, " S"]) -> Real[Array, " S"]:
        return take(merged, self.components.roots)

    def policy(self, graph: Graph, merged: Actions, staying: Actions) -> tuple[Actions, States]:
        """A policy of the original model that earns the same, and the states where it stays."""
        members, jumps = self.components.members, _chosen(self.jumps, merged - graph.mask.shape[1])
        path = xp.where(jumps >= 0, jumps, graph.states)
        # Five doublings follow a path of 32 jumps, more than any tree is deep.
        for _ in range(5):
            path = take(path, path)
        exits = self.values(path)
        stays = members & (take(jumps, exits) == _STOP)
        leaves = ~members | (exits == graph.states)
        _, towards = graph.approach(self.components.internal, leaves | stays)
        return xp.where(stays, staying, xp.where(leaves, merged, towards)), stays


def collapse(
    mdp: MDP,
    rewards: Float[Any, "..."],
    components: Components,
    pairs: Pairs,
    stop_rewards: Float[Array, " S"],
) -> Collapsed:
    """Keep some pairs, less the components' own. A state left with no action becomes terminal."""
    size, roots = mdp.num_states, components.roots
    states, pairs = np.arange(size, dtype=np.int32), pairs & ~components.internal
    merged = components.members | components.anywhere(roots != states)
    is_root = merged & (roots == states)
    in_tree = merged & (is_root | row_any(pairs))

    trees = xp.where(in_tree, roots, size)
    order = xp.argsort(trees, stable=True).astype(np.int32)
    places = sum_by(states, order, size)
    child_places = (2 * places - take(places, roots))[:, None] + np.array([1, 2], np.int32)
    children = take(order, xp.clip(child_places, 0, size - 1))
    has_child = in_tree[:, None] & (child_places < size) & (take(trees, children) == roots[:, None])

    mask = xp.hstack([pairs, has_child, in_tree[:, None]])
    free = np.zeros((size, 2), mdp.dtype)
    rewards = xp.hstack([xp.broadcast_to(rewards, pairs.shape), free, stop_rewards[:, None]])
    jumps = xp.hstack([children, np.full((size, 1), _STOP, np.int32)])
    terminal = ~row_any(mask)
    arrays = xp.where(mask, rewards, 0), mask | terminal[:, None], terminal
    model = MDP(_Merged(mdp.transition, roots, jumps), *arrays, mdp.rounding, can_end=True)
    return Collapsed(to_device(model), jumps, components)
