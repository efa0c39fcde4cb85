"""Check a list of transitions that came from a file, give them their rewards, and build a model."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Real
lazy import pandas as pd

from jaxdp._internal.memory import require_memory
from jaxdp.interop.labels import Coded
from jaxdp.interop.sheets import Sheet
from jaxdp.interop.spellings import pairs_of
from jaxdp.interop.steps import from_steps, resolve_endings
from jaxdp.model import MDP, inputs, validation

# A model holds S × A numbers however few pairs are allowed. Past both of these, it is refused.
FREE_PAIRS = 2**25
_PAIRS_PER_ROW = 8
_BYTES_PER_PAIR = 80


class Moves:
    """Transitions, numbered and checked.

    The columns of `states` are the state and the successor, and those of `actions` the action.
    Their probabilities come later, from `weigh`.
    """

    def __init__(self, states: Coded, actions: Coded) -> None:
        self.states, self.actions = states, actions
        self.shape = len(states.labels), len(actions.labels)
        self.pairs, self.successors = pairs_of(states, actions), states.codes[1]

    def name(self, pair: int, successor: int | None = None) -> str:
        state, action = divmod(pair, self.shape[1])
        arrival = "" if successor is None else f", next state {self.states.name(successor)}"
        return f"state {self.states.name(state)}, action {self.actions.name(action)}{arrival}"

    def paying_rows(
        self,
        payments: Sheet,
        rewards: Float[np.ndarray, " M"],
        pairs: Int[np.ndarray, " M"],
        successors: Int[np.ndarray, " M"] | None,
    ) -> Int[np.ndarray, " N"]:
        """For each transition, the row of `payments` that gives its reward, or -1."""
        keys, own = pairs, self.pairs
        if successors is not None:
            keys, own = keys * self.shape[0] + successors, own * self.shape[0] + self.successors

        def name(row: int) -> str:
            return self.name(pairs[row], None if successors is None else successors[row])

        payments.refuse(
            ~pd.Index(keys).isin(own), lambda row: f"{name(row)} has a reward, but no transition"
        )
        last = np.flatnonzero(~pd.Index(keys).duplicated("last"))
        distinct = pd.Index(keys[last])
        payments.refuse(
            rewards[last[distinct.get_indexer(keys)]] != rewards,
            lambda row: f"{name(row)} is given another reward further down",
        )
        return np.append(last, -1)[distinct.get_indexer(own)]

    def model(
        self,
        rewards: Float[np.ndarray, " N"],
        ends: Bool[np.ndarray, " N"] | None = None,
        terminal: Bool[np.ndarray, " S"] | None = None,
        start: Float[np.ndarray, " S"] | None = None,
    ) -> MDP:
        """Besides `terminal`, states with no rows are terminal. `ends` marks the last steps."""
        if ends is not None and ends.any():
            steps = self.states.codes[0], self.successors, rewards, ends
            idle, self.successors = resolve_endings(self.shape[0], *steps)
            terminal = idle if terminal is None else idle | terminal
        moves = self.pairs, self.successors, self.probabilities, rewards
        return from_steps(self.shape, *moves, start=start, **self.options(terminal))

    def options(self, terminal: Bool[np.ndarray, " S"] | None = None) -> dict[str, Any]:
        mask = self.totals(None).reshape(self.shape) > 0
        terminal = ~mask.any(1) if terminal is None else ~mask.any(1) | terminal
        labels = {"states": self.states.labels, "actions": self.actions.labels}
        return {"mask": mask, "terminal": terminal if terminal.any() else None} | labels

    def totals(self, terms: np.ndarray | None) -> Real[np.ndarray, " SA"]:
        return np.bincount(self.pairs, terms, self.shape[0] * self.shape[1])

    def weigh(
        self, sheet: Sheet, probabilities: Float[np.ndarray, " N"], renormalise: bool
    ) -> None:
        dtype = sheet.numbers.get("probability", probabilities).dtype
        tolerance = validation.sum_tolerance(dtype if dtype.kind == "f" else np.float64)
        sheet.refuse(
            (probabilities < 0) | (probabilities > 1 + tolerance),
            lambda row: (
                f"the probability {probabilities[row]:.10g} is not from 0 to 1"
                + "; a percentage needs its % sign" * bool(1 < probabilities[row] <= 100)
            ),
        )
        sums = self.totals(probabilities)[self.pairs]

        def explain(row: int) -> str:
            rows = np.flatnonzero(self.pairs == self.pairs[row])
            rest = ", ".join(map(sheet.place, rows[1:4].tolist())) + " and more" * (len(rows) > 4)
            problem = (
                f"the probabilities of {self.name(self.pairs[row])}"
                f"{f' (here and on {rest})' * bool(rest)} sum to {sums[row]:.10g}, not 1"
            )
            return problem + bool(sums[row]) * (
                "; correct them, or divide them by their sum with renormalise=True "
                "(--renormalise in the command)"
            )

        sheet.refuse(sums == 0 if renormalise else abs(sums - 1) > tolerance, explain)
        self.probabilities = probabilities / sums


def check_shape(sheet: Sheet, num_states: int, num_actions: int) -> None:
    size, rows = num_states * num_actions, len(sheet.places)
    what = f"{sheet.name} has {num_states:,} states and {num_actions:,} different actions"
    advice = "let states share action names, as by numbering each state's actions 0, 1, 2"
    if size > max(FREE_PAIRS, _PAIRS_PER_ROW * rows):
        raise MemoryError(
            f"{what}, so a model would hold {size:,} pairs for only {rows:,} rows; {advice}"
        )
    inputs.check_size(num_states, num_actions)
    require_memory(_BYTES_PER_PAIR * size, f"{what}, which", advice)
