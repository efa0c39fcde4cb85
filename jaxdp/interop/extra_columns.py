"""What a table's limits, durations, rates and budgeted costs mean for its model."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float
lazy import pandas as pd

from jaxdp._internal.backends import to_device
from jaxdp.interop.columns import BUDGETED
from jaxdp.interop.moves import Moves
from jaxdp.interop.sheets import Sheet
from jaxdp.interop.spellings import refuse_alike
from jaxdp.model import MDP
from jaxdp.model.entries import Entries
from jaxdp.model.timing import Timing
from jaxdp.model.validation import sum_tolerance

type Column = Float[np.ndarray, " N"]
type Numbers = dict[str, Column]

_MARGIN = sum_tolerance(np.float64)


def rough_probabilities(numbers: Numbers) -> Column:
    """Before the rows are grouped by pair. Rates give no hint of them."""
    if "probability" in numbers:
        return numbers["probability"]
    return 0 * numbers["rate"] if "rate" in numbers else (numbers["low"] + numbers["high"]) / 2


def probabilities(sheet: Sheet, moves: Moves, numbers: Numbers) -> Column:
    """Without a column of them, each lies the same share of the way between its limits."""
    if "probability" in numbers:
        return numbers["probability"]
    low, high = _limits(sheet, moves, numbers)
    least, most = (moves.totals(x)[moves.pairs] for x in (low, high))
    return low + (high - low) * ((1 - least) / np.where(most > least, most - least, 1)).clip(0, 1)


def _limits(sheet: Sheet, moves: Moves, numbers: Numbers) -> tuple[Column, Column]:
    own = numbers.get("probability", np.nan)
    low, high = (np.where(np.isnan(numbers[x]), own, numbers[x]) for x in ("low", "high"))
    sheet.refuse(
        (low < 0) | (low > high) | (high > 1),
        lambda row: (
            f"the limits {low[row]:.10g} and {high[row]:.10g} on the probability must satisfy "
            "0 ≤ low ≤ high ≤ 1; rename those columns if they mean something else"
        ),
    )
    least, most = (moves.totals(x)[moves.pairs] for x in (low, high))
    sheet.refuse(
        (least > 1 + _MARGIN) | (most < 1 - _MARGIN),
        lambda row: (
            f"the limits of {moves.name(moves.pairs[row])} sum to {least[row]:.10g} and "
            f"{most[row]:.10g}, so no probabilities between them sum to 1"
        ),
    )
    return low, np.where(least < 1, high, low)


def with_extras(sheet: Sheet, moves: Moves, numbers: Numbers, mdp: MDP) -> MDP:
    """For the model that `moves` made."""
    if flows := numbers.keys() & {"reward_rate", "cost_rate"}:
        raise ValueError(
            f"{sheet.name}: the column {min(flows)} needs rates in place of probabilities; with "
            "durations, add what it pays to each step's reward"
        )
    if "duration" in numbers:
        mdp = mdp.replace(durations=_timing(sheet, moves, numbers["duration"]))  # type: ignore[arg-type]
    if "step_discount" in numbers:
        mdp = mdp.replace(discounts=_of_pairs(sheet, moves, numbers, "step_discount"))
    costs: Any = {
        name.removeprefix(BUDGETED): _means(moves, _finite(sheet, name, column))
        for name, column in numbers.items()
        if name.startswith(BUDGETED)
    }
    limits = None
    if numbers.keys() >= {"low", "high"}:
        both = _limits(sheet, moves, numbers)
        sheet.refuse(
            (moves.probabilities == 0) & (both[1] > 0),
            lambda _: "the limits allow a move whose probability is 0; give it a small one",
        )
        limits = Entries.listed(mdp.rewards.size, moves.pairs, moves.successors, both)
    return dataclasses.replace(mdp, costs=to_device(costs or None), limits=to_device(limits))


def model_of_rates(sheet: Sheet, moves: Moves, numbers: Numbers, paid: Column | None) -> MDP:
    """A reward is paid at its jump, so on average it flows in at the jump's rate."""
    refuse_alike(sheet, moves.states, "state")
    refuse_alike(sheet, moves.actions, "action")
    others = numbers.keys() - {"rate", "reward", "cost", "reward_rate", "cost_rate"}
    if others := others | (sheet.labels.keys() & {"done"}):
        raise ValueError(f"{sheet.name}: the column rate does not combine with {min(others)}")
    rates, stays = (
        _finite(sheet, "rate", numbers["rate"]),
        moves.successors == moves.states.codes[0],
    )
    # The diagonal of a generator matrix is minus the other rates, and no event.
    sheet.refuse((rates < 0) & ~stays, lambda row: f"the rate {rates[row]:.10g} is negative")
    rates, flows = rates.clip(0), np.zeros(moves.shape)
    if paid is not None:
        flows += moves.totals(rates * np.where(rates > 0, paid, 0)).reshape(moves.shape)
    for name, sign in ("reward_rate", 1), ("cost_rate", -1):
        if name in numbers:
            flows += sign * _of_pairs(sheet, moves, numbers, name)
    return MDP.from_rates((rates, (moves.pairs, moves.successors)), flows, **moves.options())


def _finite(sheet: Sheet, name: str, column: Column) -> Column:
    sheet.refuse(np.isinf(column), lambda _: f"the {name} is infinite")
    return column


def _means(moves: Moves, column: Column) -> Float[np.ndarray, "S A"]:
    return moves.totals(moves.probabilities * column).reshape(moves.shape)


def _firsts(keys: np.ndarray) -> np.ndarray:
    """For each row, the first that has its key."""
    codes = pd.factorize(keys)[0]
    return np.unique(codes, return_index=True)[1][codes]


def _of_pairs(sheet: Sheet, moves: Moves, numbers: Numbers, name: str) -> Float[np.ndarray, "S A"]:
    column, firsts = _finite(sheet, name, numbers[name]), _firsts(moves.pairs)
    sheet.refuse(
        column != column[firsts],
        lambda row: (
            f"{moves.name(moves.pairs[row])} has one {name}, which {sheet.place(firsts[row])} "
            f"gives as {column[firsts[row]]:.10g}, not {column[row]:.10g}"
        ),
    )
    table = np.zeros(moves.shape)
    table.flat[moves.pairs] = column
    return table


def _timing(sheet: Sheet, moves: Moves, durations: Column) -> Timing:
    sheet.refuse(
        ~((durations > 0) & (durations < np.inf)),
        lambda row: f"the duration {durations[row]:.10g} is not positive and finite",
    )
    if np.array_equal(durations, durations[_firsts(moves.pairs)]):
        return Timing(durations=_of_pairs(sheet, moves, {"duration": durations}, "duration"))  # type: ignore[arg-type]
    firsts = _firsts(moves.pairs.astype(np.int64) * (moves.shape[0] + 1) + moves.successors + 1)
    sheet.refuse(
        durations != durations[firsts],
        lambda row: f"{sheet.place(firsts[row])} gives the same transition another duration",
    )
    rows = np.unique(firsts)
    count = moves.shape[0] * moves.shape[1]
    own = Entries.listed(count, moves.pairs[rows], moves.successors[rows], durations[rows])
    return Timing(durations=_means(moves, durations), by_successor=own)  # type: ignore[arg-type]
