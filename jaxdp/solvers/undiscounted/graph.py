"""What can and must happen in a model, whatever the probabilities (de Alfaro 1997).

Each question is answered here by passes over the model, about as many as its longest path has
steps. That works for any kind, traced or not. Concrete answers are NumPy arrays.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal.arrays import min_by, row_any, sum_by, take, transpose
from jaxdp._internal.backends import fetch, xp
from jaxdp._internal.compilation import compiled
from jaxdp._internal.control import settle
from jaxdp.model import MDP
from jaxdp.transitions import Transition

type States = Bool[Any, " S"]
type Pairs = Bool[Any, "S A"]
type Actions = Int[Any, " S"]
type Labels = Int[Any, " S"]


class Components(NamedTuple):
    """Maximal end components: sets in which play can stay for ever and visit every state."""

    roots: Labels  # the first state of each state's component, or else that state
    internal: Pairs  # the pairs that stay in their component

    @property
    def members(self) -> States:
        return row_any(self.internal)

    def anywhere(self, flags: States) -> States:
        """Whether a flag is set anywhere in each state's component."""
        return take(sum_by(flags.astype(np.int32), self.roots, len(flags)), self.roots) > 0


class Graph:
    def __init__(self, mdp: MDP) -> None:
        self._transition, self._dtype = mdp.transition, mdp.dtype
        self.mask, terminal, termination = fetch((mdp.mask, mdp.terminal, mdp.termination))
        self.states = np.arange(mdp.num_states, dtype=np.int32)
        self.terminal = np.zeros(mdp.num_states, bool) if terminal is None else terminal
        self.playable = self.mask & ~self.terminal[:, None]
        self._termination = np.zeros((), mdp.dtype) if termination is None else termination
        self.may_end = self._termination > 0

    def stays(self, labels: Labels) -> Pairs:
        """The pairs whose successors all have their state's label."""
        return fetch(_stays(self._transition, labels))

    def prune(self, pairs: Pairs, goal: States) -> Pairs:
        """Drop the pairs that may lead to a state with none left, unless that is a goal."""
        return settle(lambda kept: kept & ~(self._chances(~(row_any(kept) | goal)) > 0), pairs)

    def approach(self, pairs: Pairs, goal: States, or_end: bool = False) -> tuple[States, Actions]:
        """The states that may reach a goal through some pairs, and the actions that lead there."""

        def widen(state: tuple[States, Actions]) -> tuple[States, Actions]:
            reached, policy = state
            chances = xp.where(pairs, self._chances(reached) + or_end * self._termination, 0)
            return reached | row_any(chances > 0), xp.where(reached, policy, first_best(chances))

        return settle(widen, (goal, 0 * self.states))

    def split(self, pairs: Pairs) -> Labels:
        """Labels below 2 S. If no pair changes its label, they mark strongly connected sets."""
        # In a shuffled order the sets split about evenly, as in quicksort.
        by_rank = np.random.default_rng(0).permutation(self.states)
        ranks = np.argsort(by_rank).astype(np.int32)

        def spread(colours: Labels) -> Labels:
            ahead = xp.where(pairs, fetch(_highest(self._transition, colours)), 0)
            colours = xp.maximum(colours, ahead.max(1))
            return take(colours, take(by_rank, colours))

        # Each state takes the highest rank that it can reach. The states that the holder of that
        # rank can reach in turn, without leaving the colour, are strongly connected (Orzan 2004).
        colours = settle(spread, ranks)
        within = pairs & self.stays(colours)

        def widen(reached: States) -> States:
            leaving = (within & reached[:, None]).astype(self._dtype)
            return reached | (fetch(_arrivals(self._transition, leaving)) > 0)

        return 2 * colours + settle(widen, colours == ranks)

    def endless(self, pairs: Pairs) -> Pairs:
        """Those of some pairs with which play can go on for ever, using no others."""
        return self.prune(pairs & ~self.may_end, self.states < 0)

    def safe_pairs(self, goal: States) -> Pairs:
        """The pairs after which some policy is sure to reach a goal or to end."""

        def narrow(pairs: Pairs) -> Pairs:
            hopeful, _ = self.approach(pairs, goal, or_end=True)
            return self.prune(pairs & hopeful[:, None], goal)

        waiting = self.playable & self._waiting()
        moving = settle(narrow, self.playable & ~waiting)
        return moving | (waiting & (row_any(moving) | goal)[:, None])

    def end_components(self, pairs: Pairs) -> Components:
        """Split into strongly connected sets, drop the pairs that leave theirs, and repeat."""

        def refine(state: tuple[Pairs, Labels]) -> tuple[Pairs, Labels]:
            kept = self.endless(state[0])
            labels = self.split(kept)
            return kept & self.stays(labels), labels

        waiting = pairs & self._waiting()
        moving, labels = settle(refine, (pairs & ~waiting, self.states))
        firsts = min_by(self.states, labels, 2 * len(labels))
        return Components(take(firsts, labels), moving | waiting)

    def _waiting(self) -> Pairs:
        """Waiting in place leads nowhere, and would make every round drop just one state."""
        return self.stays(self.states) & ~self.may_end

    def _chances(self, states: States) -> Float[Any, "S A"]:
        return fetch(_expect(self._transition, states.astype(self._dtype)))


def first_best(table: Any) -> Actions:
    return xp.argmax(table, 1).astype(np.int32)


@compiled
def _expect(transition: Transition, values: Float[Array, " S"]) -> Float[Array, "S A"]:
    return transition.expect(values)


@compiled
def _highest(transition: Transition, labels: Labels) -> Int[Array, "S A"]:
    return transition.highest(labels)


@compiled
def _stays(transition: Transition, labels: Labels) -> Pairs:
    top, highest = labels.max(), transition.highest
    return (highest(labels) == labels[:, None]) & (highest(top - labels) == top - labels[:, None])


@compiled
def _arrivals(transition: Transition, leaving: Float[Array, "S A"]) -> Float[Array, " S"]:
    return transpose(transition.expect, leaving[:, 0])(leaving)
