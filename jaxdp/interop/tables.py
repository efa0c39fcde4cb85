"""Models from tables with a row for each transition."""

import dataclasses
import os
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float

from jaxdp.interop import extra_columns as extra
from jaxdp.interop.columns import Columns
from jaxdp.interop.labels import fill_last_successors, read_flags, read_labels
from jaxdp.interop.moves import Moves, check_shape
from jaxdp.interop.numerals import read_numbers
from jaxdp.interop.prism import from_prism, is_explicit
from jaxdp.interop.sheets import Sheet, Source, read_sheet
from jaxdp.interop.spellings import reconcile
from jaxdp.model import MDP

_MOVE = "state", "action", "next_state", "probability"
_WHOLE_TABLE = Columns((*_MOVE, "reward"), ("done",), extras=True)
_TRANSITIONS = Columns(_MOVE, ("reward", "done"), by_position=True, extras=True)
_PAYMENTS = Columns(
    ("state", "action", "reward"), ("next_state", "done"), by_position=True, extras=True
)


def from_table(table: Source, *, renormalise: bool = False) -> MDP:
    """A model from the columns state, action, next_state, probability and reward or cost.

    States and actions are any labels. A state that appears only as a successor is terminal, a
    pair that is not listed is forbidden, and repeated successors are summed. A column `done`
    marks the steps that end the episode. Further columns are `low` and `high`, `duration`,
    `step_discount`, `cost:<name>`, and in place of probabilities `rate` and `reward_rate`.

    Args:
        table: a pandas frame, or the path of a text table or of PRISM's or Storm's `.tra` file.
        renormalise: divide each pair's probabilities by their sum, which must otherwise be 1.

    Examples:
        >>> import pandas as pd
        >>> columns = ["state", "action", "next_state", "probability", "reward"]
        >>> rows = [("new", "run", "new", 0.75, 10), ("new", "run", "scrap", 0.25, 2)]
        >>> mdp = jaxdp.from_table(pd.DataFrame(rows, columns=columns))
        >>> print(mdp.rewards[mdp.states.index("new")], mdp.terminal)
        [8.] [False  True]
    """
    return _read(table, None, renormalise)


def from_mdpsolver(transitions: Source, rewards: Source, *, renormalise: bool = False) -> MDP:
    """A model from the pair of CSV files that mdpsolver reads, or from two frames like them.

    Columns go by their names where `from_table` knows those, and the rest by their order.

    Args:
        transitions: state, action, next state and probability, as for `tranMatFromFile`.
        rewards: state, action and reward, as for `rewardsFromFile`. With a column `next_state`,
            each reward is that of one transition, and those not listed pay 0.
        renormalise: divide each pair's probabilities by their sum, which must otherwise be 1.

    Examples:
        >>> import pandas as pd
        >>> moves = {"state": [0, 1], "action": 0, "next_state": [1, 0], "probability": 1.0}
        >>> rewards = {"state": [0, 1], "action": 0, "reward": [5.0, -1.0]}
        >>> print(jaxdp.from_mdpsolver(pd.DataFrame(moves), pd.DataFrame(rewards)).rewards[:, 0])
        [ 5. -1.]
    """
    return _read(transitions, rewards, renormalise)


def _read(table: Source, rewards: Source | None, renormalise: bool) -> MDP:
    if isinstance(table, str | os.PathLike) and is_explicit(Path(table)):
        return from_prism(table, rewards=rewards, renormalise=renormalise)
    sheet = read_sheet(table, _WHOLE_TABLE if rewards is None else _TRANSITIONS)
    sheets = [sheet] if rewards is None else [sheet, read_sheet(rewards, _PAYMENTS)]
    numbers, ends = read_numbers(sheet), _ends(sheet)
    paid = _rewards(sheet, numbers) if numbers.keys() & {"reward", "cost"} else None

    fill_last_successors(sheet, ends)
    states = read_labels(
        *(
            (each, name)
            for each in sheets
            for name in ("state", "next_state")
            if name in each.labels
        )
    )
    actions = read_labels(*((each, "action") for each in sheets))
    check_shape(sheet, len(states.labels), len(actions.labels))
    states, actions = reconcile(sheet, states, actions, extra.rough_probabilities(numbers), ends)
    moves = Moves(states, actions)
    if "rate" in numbers:
        return extra.model_of_rates(sheet, moves, numbers, paid)
    moves.weigh(sheet, extra.probabilities(sheet, moves, numbers), renormalise)
    if paid is None or rewards is not None:
        paid, ends = _joined(moves, sheet, sheets[1], paid, ends)
    # Their text is as large as the model.
    sheet = dataclasses.replace(sheet, labels={}, numbers={})
    del sheets
    return extra.with_extras(sheet, moves, numbers, moves.model(paid, ends))


def _joined(
    moves: Moves,
    sheet: Sheet,
    payments: Sheet,
    own: Float[np.ndarray, " N"] | None,
    ends: Bool[np.ndarray, " N"],
) -> tuple[Float[np.ndarray, " N"], Bool[np.ndarray, " N"]]:
    """Each transition's reward and ending, given a second table and any rewards of its own."""
    if others := payments.numbers.keys() - {"reward", "cost"}:
        raise ValueError(f"{payments.name}: the column {min(others)} belongs with the transitions")
    listed = _rewards(payments, read_numbers(payments))
    state, *rest = moves.states.codes[2:]
    successor = rest[0] if rest else None
    pairs = state.astype(np.int64) * moves.shape[1] + moves.actions.codes[1]
    rows = moves.paying_rows(payments, listed, pairs, successor)
    if successor is None:
        # mdpsolver itself would pay -1 there, which can hardly be meant.
        sheet.refuse(
            rows < 0, lambda row: f"{moves.name(moves.pairs[row])} has no reward in {payments.name}"
        )
    paid = np.append(listed, 0)[rows]
    if own is not None:
        sheet.refuse(
            own != paid,
            lambda row: (
                f"this row pays {own[row]:.10g}, but {payments.name} says {paid[row]:.10g}; "
                "keep the rewards in one of the two"
            ),
        )
    return paid, ends | np.append(_ends(payments), False)[rows]


def _rewards(sheet: Sheet, numbers: dict[str, Float[np.ndarray, " N"]]) -> Float[np.ndarray, " N"]:
    is_cost = "cost" in numbers
    rewards = 0 - numbers["cost"] if is_cost else numbers["reward"]
    sheet.refuse(
        rewards == np.inf, lambda _: "the cost is -inf" if is_cost else "the reward is +inf"
    )
    return rewards


def _ends(sheet: Sheet) -> Bool[np.ndarray, " N"]:
    return (
        read_flags(sheet, "done") if "done" in sheet.labels else np.zeros(len(sheet.places), bool)
    )
