"""The long run of one policy's chain (Puterman 1994, section 8.2), as linear solves."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxdp._internal.arrays import min_by, pytree, sum_by, take
from jaxdp._internal.backends import fetch, xp
from jaxdp._internal.compilation import compiled
from jaxdp.linear import System
from jaxdp.model import MDP
from jaxdp.model.policy import restrict
from jaxdp.operators.base import Backup, Equation, Solve, Values
from jaxdp.operators.q_values import finite_q_values, zero_terminal
from jaxdp.solvers.fixed_point import without_derivatives
from jaxdp.solvers.undiscounted.adjacency import graph_of


class LongRun:
    """A chain, split into its recurrent classes and its transient states."""

    def __init__(self, chain: MDP, solve: Solve) -> None:
        graph = graph_of(without_derivatives(chain))
        classes = graph.end_components(graph.playable)
        self._roots, self._members = classes.roots, classes.members
        self._settled, self._states = self._members | graph.terminal, graph.states
        self._solve, self._can_end = solve, chain.can_end
        is_root = self._members & (self._roots == graph.states)
        # Then it does not matter where play starts, or how long it takes to settle.
        self._sole_root = is_root & (is_root.sum() == 1) & (not chain.can_end)
        numbers = np.ones((), chain.dtype), np.zeros((), chain.dtype), chain.rounding.rows
        self._transient = System(chain.transition, *numbers, self._settled)
        self._recurrent = System(chain.transition, *numbers, ~self._members, self._roots)

    def gain_and_bias(self, rewards: Values, drift: Values | float = 0) -> tuple[Values, Values]:
        """The g and h with g = drift + P g and g + h = rewards + P h.

        h is 0 in state 0 or, if the chain can end, in terminal states.
        """
        both = self._solve(self._recurrent, xp.where(self._members, rewards, 0))
        gain = self._extend(at_roots := take(both, self._roots), drift)
        bias = self._extend(both - at_roots, rewards - gain)
        return gain, bias if self._can_end else bias - bias[0]

    def shares(self, start: Values) -> Values:
        """The start's gain is linear in the rewards, and these are its coefficients."""
        transient = self._transient.transpose()
        start = xp.where(self._sole_root.any(), self._sole_root * start.sum(), start)
        visits = self._solve(transient, xp.where(self._settled, 0, start))
        arrivals = xp.where(self._members, start + fetch(_carry(transient, visits)), 0)
        by_class = sum_by(arrivals, self._roots, len(start))
        return xp.where(self._members, self._solve(self._recurrent.transpose(), by_class), 0)

    def until_busiest(self, shares: Values) -> System:
        """The chain that stops in the state of each class that has the highest share."""
        size, shares = len(shares), xp.nan_to_num(shares)
        highest = shares == -take(min_by(-shares, self._roots, size), self._roots)
        firsts = min_by(xp.where(highest, self._states, size), self._roots, size)
        busiest = self._states == take(firsts, self._roots)
        stops = xp.where(self._members, busiest, self._settled | self._sole_root.any())
        return dataclasses.replace(self._transient, terminal=stops)

    def _extend(self, recurrent: Values, rewards: Values | float) -> Values:
        """Give each transient state its rewards on the way plus the value where it arrives."""
        target = xp.where(self._settled, 0, rewards + fetch(_carry(self._transient, recurrent)))
        return recurrent + self._solve(self._transient, target)


@pytree
class GainAndBias(Equation):
    """g = P g and h = r + P h - g, for the derivatives of both. Nearby, the policy is the same."""

    mdp: MDP

    def follow(self, values: Float[Array, "2 S"], policy: Array) -> Backup:
        chain, (gain, bias) = restrict(self.mdp, policy), values
        drift = zero_terminal(chain.terminal, chain.transition.expect(gain)[:, 0])
        return Backup(
            values, jnp.stack([drift, finite_q_values(chain, bias, 1)[:, 0] - gain]), policy
        )

    def solve_linearised(
        self, backup: Backup, change: Float[Array, "2 S"], solve: Solve
    ) -> Float[Array, "2 S"]:
        long_run = LongRun(restrict(self.mdp, backup.policy), solve)
        return jnp.stack(long_run.gain_and_bias(change[1], change[0]))


@compiled
def _carry(system: System, x: Values) -> Values:
    return system.carry_tangent(x)
