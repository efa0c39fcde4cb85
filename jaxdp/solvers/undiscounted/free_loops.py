"""The end components that pay nothing, where nature picks each row.

A pair stays in a set if it does so surely against a nature that harms, or with one that helps.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal.arrays import min_by, row_any, take, unit_roundoff
from jaxdp._internal.backends import fetch, xp
from jaxdp._internal.compilation import compiled
from jaxdp._internal.control import settle
from jaxdp.model import MDP
from jaxdp.operators.base import Values
from jaxdp.solvers.undiscounted.adjacency import graph_of
from jaxdp.solvers.undiscounted.graph import Components, Labels, Pairs, States
from jaxdp.transitions import Sparse
from jaxdp.transitions.risky import ENDED, Risky
from jaxdp.transitions.table import Table


class Outcomes(NamedTuple):
    """Of each pair. If nature may move anywhere, the last stands for that."""

    chances: Any
    successors: Int[Array, "SA K"]
    paid: Float[Array, "SA K"]

    @classmethod
    def of(cls, mdp: Any) -> Outcomes:
        risky, successors = mdp.transition, mdp.transition.support().each_successor
        chances = risky.table.by_pair().probabilities
        if risky.reach:
            chances = jnp.pad(chances, ((0, 0), (0, 1)))
            successors = jnp.column_stack([successors, _states(mdp)])
        paid = mdp.rewards.reshape(-1, 1) + (0 if risky.bonuses is None else risky.bonuses)
        return cls(chances, successors, jnp.broadcast_to(paid, successors.shape))

    @property
    def possible(self) -> Bool[Array, "SA K"]:
        return jax.tree.leaves(self.chances)[-1] > 0

    def inside(self, mdp: Any, labels: Labels) -> Bool[Array, "SA K"]:
        """Those that pay nothing and keep their state's label."""
        kept = take(labels, self.successors.clip(0)) == take(labels, _states(mdp))[:, None]
        kept &= (self.successors != ENDED) & (self.paid == 0)
        return kept.at[:, -1].set(False) if mdp.transition.reach < 0 else kept

    def taken(self, mdp: Any, wanted: Bool[Array, "SA K"]) -> Bool[Array, "SA K"]:
        """Those that nature leaves possible, if the player wants some and is paid for no others."""
        reply = jax.vmap(jax.grad(mdp.transition.measure))
        return self.cleaned(reply(wanted.astype(mdp.dtype), self.chances)) > 0

    def cleaned(self, weights: Float[Array, "SA K"]) -> Float[Array, "SA K"]:
        """Without the weights that only rounding left. A tiny chance of the model's own stays."""
        own, tiny = jax.tree.leaves(self.chances)[0], 8 * unit_roundoff(weights.dtype)
        small = jnp.where(own < tiny, jnp.clip(weights, 0, own), 0)
        return jnp.where(weights >= tiny, weights, small)


def free_loops(mdp: MDP, playable: Pairs) -> Components:
    """Split into strongly connected sets, let nature keep to them if it will, and repeat."""

    def refine(state: tuple[Any, Pairs, Labels]) -> tuple[Any, Pairs, Labels]:
        moves, staying = _moves_inside(mdp, *state[1:])
        staying, edges = fetch((staying, moves.transition.probabilities > 0))  # type: ignore[attr-defined]
        labels = graph_of(moves).split(staying)
        together = xp.where(row_any(staying), 0, 1 + states)
        labels = xp.where(fetch(moves_freely(mdp)), together, labels).astype(np.int32)
        return xp.append(edges.sum(1), staying), staying, labels

    states = np.arange(mdp.num_states, dtype=np.int32)
    first = np.full(2 * playable.size, -1), playable, xp.where(row_any(playable), 0, 1 + states)
    _, staying, labels = settle(refine, first)
    return Components(take(min_by(states, labels, 2 * len(labels)), labels), staying)


def kept_from(mdp: MDP, playable: Pairs, goal: States) -> States:
    """The states in which a nature that harms can keep play from a goal and from ending."""

    def widen(reached: States) -> States:
        return reached | row_any(playable & fetch(_may_arrive(mdp, reached)))

    return ~settle(widen, goal)


@compiled
def _may_arrive(mdp: Any, goal: States) -> Pairs:
    outcomes = Outcomes.of(mdp)
    arrives = (outcomes.successors == ENDED) | take(goal, outcomes.successors.clip(0))
    return (outcomes.taken(mdp, arrives) & arrives).any(1).reshape(mdp.transition.shape)


def moves_freely(mdp: Any) -> Bool[Any, ""]:
    """Whether nature helps, and may move to any state."""
    return mdp.transition.measure.radius > 0 if mdp.transition.reach > 0 else np.False_


@compiled
def _moves_inside(mdp: Any, pairs: Pairs, labels: Labels) -> tuple[MDP, Pairs]:
    outcomes = Outcomes.of(mdp)
    inside = outcomes.inside(mdp, labels)
    taken = outcomes.taken(mdp, inside)
    staying = pairs & jnp.all(inside | ~taken, 1).reshape(pairs.shape)
    weights = (taken & staying.reshape(-1, 1)).astype(mdp.dtype)
    moves = Sparse(weights, outcomes.successors.clip(0), pairs.shape)
    return dataclasses.replace(mdp, transition=moves), staying


@compiled
def after_reply(mdp: Any, values: Values) -> MDP:
    """The model in which nature keeps to its choice against these values."""
    weights, successors = mdp.transition.weights(values)
    table = Table(Outcomes.of(mdp).cleaned(weights), successors)
    risky: Risky = dataclasses.replace(mdp.transition, measure=_MEAN, table=table, reach=0)
    return dataclasses.replace(mdp, transition=risky)


def _states(mdp: MDP) -> Int[Array, " SA"]:
    return jnp.repeat(jnp.arange(mdp.num_states, dtype=np.int32), mdp.num_actions)


def _mean(values: Float[Array, " K"], chances: Float[Array, " K"]) -> Float[Array, ""]:
    return jnp.sum(values * chances)


_MEAN = jax.tree_util.Partial(_mean)
