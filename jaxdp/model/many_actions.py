"""Build a model that stores nothing of size S × A."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal.arrays import fused_reduce, take
from jaxdp._internal.backends import fetch, is_traced, numpy_or_jit, stop_gradient, to_device, xp
from jaxdp._internal.faults import Fault
from jaxdp._internal.functions import Traced
from jaxdp.model import generation, structure, validation
from jaxdp.model.axes import Index, Product
from jaxdp.model.computed import Computed, Search
from jaxdp.model.generation import Options
from jaxdp.model.means import mean_of
from jaxdp.model.rounding import Rounding, sum_error
from jaxdp.model.rules import Rules
from jaxdp.model.stages import FORBIDDEN, Ahead, are_sound, follow_stages
from jaxdp.transitions.blocks import map_blocks
from jaxdp.transitions.generated import checked_weights
from jaxdp.transitions.on_demand import OnDemand
from jaxdp.transitions.program import Program
from jaxdp.transitions.staged import Staged

# With fewer actions or pairs, or with `monotone` fewer than the last number, a table is quicker.
_MANY_ACTIONS, _MANY_PAIRS, _PAIRS_TO_SEARCH = 256, 2**24, 2**20
# Up to this many pairs, all are checked: when the model is built, and by a solve's last backup.
_MOST_CHECKED = 10**8


def search_for(
    rules: Rules, given: Options, tabulate: bool | None, monotone: Mapping[str, str] | None
) -> Search | None:
    """None if the rewards are to be stored."""
    names = _longest(rules.states), _longest(rules.actions)
    if monotone is not None:
        match list(monotone.items()) if isinstance(monotone, Mapping) else None:
            case [(state, action)] if state in rules.states.axes and action in rules.actions.axes:
                names = state, action
            case _:
                raise ValueError(
                    f"monotone must map one of the state axes {list(rules.states.axes)} to one of "
                    f"the action axes {list(rules.actions.axes)}, not {monotone}"
                )
    pairs = rules.states.size * rules.actions.size
    many = rules.actions.size >= _MANY_ACTIONS and pairs > _MANY_PAIRS
    has_table = given.keys() & {"termination", "discounts", "durations"} or not isinstance(
        given.get("mask"), Traced | None
    )
    if tabulate or has_table or not (many or (monotone and pairs > _PAIRS_TO_SEARCH)):
        return None
    trusted = bool(monotone) and pairs > _MOST_CHECKED
    states, actions = rules.states.space, rules.actions.space
    return Search(states.counts_around(names[0]), actions.counts_around(names[1]), trusted)


def _longest(product: Product) -> str:
    return max(product.axes, key=lambda name: (name not in product.shocks, len(product.axes[name])))


def build(
    stages: Sequence[Rules], given: Options, search: Search, tabulate: bool | None
) -> Computed:
    rules, mask = stages[0], given.get("mask")
    of_states = {name: x for name, x in given.items() if name != "mask"}
    arrays = {name: generation.as_array(rules, name, x) for name, x in of_states.items()}
    if isinstance(mask, Traced) and mask.shapes.dtype != bool:
        raise TypeError(f"mask must be an array of True and False, not of {mask.shapes.dtype}")
    ahead, first = follow_stages(stages, tabulate), None
    if sharing := structure.sharing(rules, None):
        first, ahead = generation.shared(rules, sharing, ahead, tabulate)
    pair = _Pair(rules, mask, ahead, to_device(first))  # type: ignore[arg-type]
    _ = rules.traced, rules.traced_chances
    payoff, cancelled = Program.trace_each(pair.payoff, 2)
    dtype = payoff.output.dtype
    if first is None:
        row = rules.programs
        first = OnDemand(row.successors, row.weights, (rules.states.size, rules.actions.size))
    transition = Staged.of(first, ahead.stages, dtype)

    everywhere = np.arange(rules.states.size, dtype=np.int32)
    states = everywhere if search.pairs <= _MOST_CHECKED else search.spread()
    programs = stop_gradient((payoff, cancelled))
    culprits, idle, most = fetch(
        _survey(*programs, *to_device((states, np.arange(rules.actions.size, dtype=np.int32))))
    )
    terminal = arrays.get("terminal")
    live = np.True_ if terminal is None else ~take(terminal, states)
    broken: Any = live & ((culprits < rules.actions.size) | idle)
    if not is_traced(broken) and (broken := np.asarray(broken)).any():
        with jax.core.eval_context():
            raise ValueError(pair.explain(int(states[at := broken.argmax()]), int(culprits[at])))

    invalid = broken.any() | ~are_sound(stages) | generation.option_faults(rules, of_states, {})
    events = rules.events.size + ahead.events
    rows = sum_error(stop_gradient(transition).roundings() + events, dtype)
    errors = (
        xp.where(invalid, np.nan, rows),
        sum_error(events, dtype),
        xp.where(live, most, 0).max() + ahead.cancelled,
    )
    start = arrays.get("start")
    fields = {
        "transition": transition,
        "payoff": payoff,
        "terminal": terminal if terminal is None else terminal.copy(),
        "rounding": Rounding(*(xp.asarray(error, dtype) for error in errors)),
        "start": start
        if start is None
        else validation.distribution("start", start, rules.states.space),
        "outcomes": generation.outcomes_of(stages),
    }
    labels: Any = {"states": rules.states.space, "actions": rules.actions.space}
    return Computed(**to_device(fields), **labels, can_end=terminal is not None, search=search)


class _Pair:
    """All that validation would find out about one pair. `first` is given if rows are shared."""

    def __init__(self, rules: Rules, mask: Traced | None, ahead: Ahead, first: Any) -> None:
        self._rules, self._mask, self._ahead, self._first = rules, mask, ahead, first

    def payoff(self, state: Index, action: Index) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """As for `Computed.payoff`, and how much cancels in it."""
        rules = self._rules
        _, _, chances, paid = rules.row(state, action)
        mean, cancelled = mean_of(chances, paid if structure.pays_by_event(rules) else paid[:1])
        later, label, sound = self._ahead_of(state, action)
        if rules.is_risky:
            sound &= ~rules.faults(state, action).any()
        allowed = (mean != -np.inf) & (label != FORBIDDEN)
        if self._mask is not None:
            allowed &= self._mask(*rules.arguments(state, action))
        sound &= (label == 0) & (mean < np.inf)
        payoff = jnp.where(allowed, jnp.where(sound, mean + later, np.nan), -np.inf)
        if self._mask is not None and self._mask.risks:
            payoff = jnp.where(
                (self._mask_fault(state, action) > 0) & (mean != -np.inf), np.nan, payoff
            )
        return payoff.astype(mean.dtype), jnp.where(allowed, cancelled, 0)

    def explain(self, state: int, action: int) -> str:
        spaces = self._rules.states.space, self._rules.actions.space
        if action == self._rules.actions.size:
            return f"state {spaces[0].describe(state)} has no allowed action and is not terminal"
        place, pair = (
            validation.describe_pair(*spaces, state, action),
            jnp.array([state, action], np.int32),
        )
        if self._mask is not None and (fault := self._mask_fault(*pair)):
            return f"at {place} the function `mask` {Fault(int(fault))}"
        label = int(self._ahead_of(*pair)[1])
        return f"{place} {self._ahead.flaw(label) if label else self._rules.flaw(state, action)}"

    def _mask_fault(self, state: Index, action: Index) -> Int[Array, ""]:
        assert self._mask is not None
        return self._mask.marked(*self._rules.arguments(state, action)).faults

    def _ahead_of(self, state: Index, action: Index) -> tuple[Any, Any, Any]:
        """What later stages pay, their highest label, and whether the pair's own row is sound."""
        rewards, flaws = self._ahead.rewards, self._ahead.flaws
        if self._first is not None:
            row = self._first.sample(None, state, action)
            later, label = (0 if x is None else take(x, row) for x in (rewards, flaws))
            return later, label, np.True_
        successors, weights, *_ = self._rules.row(state, action)
        total = lax.stop_gradient(checked_weights(weights, successors).sum())
        places = successors.clip(0)
        later = 0 if rewards is None else (weights * take(rewards, places)).sum() / total
        label = 0 if flaws is None else jnp.where(weights > 0, take(flaws, places), 0).max()
        return later, label, abs(total - 1) <= validation.sum_tolerance(weights.dtype)


@numpy_or_jit
def _survey(
    payoff: Program, cancelled: Program, states: Int[Array, " N"], actions: Int[Array, " A"]
) -> tuple[Int[Array, " N"], Bool[Array, " N"], Float[Array, " N"]]:
    """By state: the first unsound action or A, whether none is allowed, and the most cancelled."""

    def survey(state: Index) -> tuple[Array, ...]:
        paid, most = (jax.vmap(x, (None, 0))(state, actions) for x in (payoff, cancelled))
        paid = lax.optimization_barrier(paid)
        return fused_reduce(
            (jnp.minimum, jnp.where(jnp.isnan(paid), actions, len(actions)), len(actions)),
            (jnp.logical_and, paid == -np.inf, True),
            (jnp.maximum, most, 0),
        )

    return map_blocks(survey, states, len(actions))
