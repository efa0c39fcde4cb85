"""Build a model from rules, in the form that makes its expectations cheapest."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal.backends import fetch, is_traced, stop_gradient, to_device, xp
from jaxdp._internal.faults import Fault
from jaxdp._internal.functions import Traced
from jaxdp._internal.memory import require_memory
from jaxdp.model import inputs, structure
from jaxdp.model import outcomes as realised
from jaxdp.model.axes import Index
from jaxdp.model.means import first_rewards, mean_rewards, worst_faults
from jaxdp.model.rounding import sum_error
from jaxdp.model.rules import Rules
from jaxdp.model.stages import FORBIDDEN, Ahead, Paths, are_sound, follow_stages
from jaxdp.model.validation import describe_pair, read_option
from jaxdp.transitions import Transition
from jaxdp.transitions.generated import Generated, only
from jaxdp.transitions.program import Program
from jaxdp.transitions.staged import Staged
from jaxdp.transitions.tabulation import evaluate, tabulated

_TIMING = "discounts", "durations"
_OF_PAIRS = "mask", "termination", *_TIMING

type Options = Mapping[str, Traced | Array]


def read_options(
    stages: Sequence[Rules], devices: int, **options: Any
) -> tuple[list[Rules], Options]:
    """The options as traces or arrays, and the stages with what the first needs of them."""
    rules = stages[0]
    inputs.check_size(-(-rules.states.size // devices), rules.actions.size)
    inputs.check_size(rules.states.size, 1)
    for stage in stages:
        require_memory(
            80 * (stage.states.size // devices + stage.events.size),
            f"even streamed, a model of {stage.states.size:,} states and "
            f"{stage.events.size:,} events",
            "no kind holds less, so use fewer of them, or give the events in stages",
        )
    given = {name: _read(rules, name, x) for name, x in options.items() if x is not None}
    return [dataclasses.replace(rules, termination=given.get("termination")), *stages[1:]], given


def generate(
    stages: Sequence[Rules], given: Options, tabulate: bool | None
) -> tuple[inputs.Parts, dict[str, Any]]:
    """The parts of a model that stores its rewards, and the options as arrays."""
    rules, shape = stages[0], stages[0].shape
    require_memory(
        80 * shape[0] * shape[1],
        f"even streamed, a model of {shape[0]:,} states and {shape[1]:,} actions",
        "use fewer of them; with very many actions, give `mask` as a function and no `termination`",
    )
    arrays = {name: as_array(rules, name, x) for name, x in given.items()}
    chances, rewards = rules.programs[2:]
    mean = mean_rewards if structure.pays_by_event(rules) else first_rewards

    pairs: Any = np.arange(shape[0] * shape[1], dtype=np.int32).reshape(shape)
    means, cancelled = fetch(mean(*stop_gradient((chances, rewards)), to_device(pairs)))
    live = ~arrays["terminal"][:, None] if "terminal" in arrays else np.True_
    allowed: Any = arrays.get("mask", np.ones(shape, bool)) & live
    used = allowed & (means != -np.inf)
    matters = {"mask": live & (used | ~allowed), "termination": used}
    matters |= dict.fromkeys(_TIMING, used)
    faulty = option_faults(rules, given, matters) | _step_faults(rules, allowed, pairs)
    if is_traced(rules.programs):
        pairs = only(used, pairs)
    if is_traced(chances, rewards):
        means = jnp.where(used, mean(chances, rewards, pairs)[0], means)
    for name in "termination", *_TIMING:
        if isinstance(rule := given.get(name), Traced) and is_traced(arrays[name]):
            arrays[name] = _everywhere(rules, name, rule, only(used, pairs))
    if "termination" in arrays:
        going_on = stop_gradient(1 - arrays["termination"]).astype(means.dtype)
        means = means * xp.where(used, going_on, 1)

    known = allowed if is_traced(used) else used
    transition, ahead = _transition(stages, known, used, pairs, tabulate)
    if ahead is not None:
        later, flaws = ahead.seen_through(transition)
        means = means if later is None else means + xp.where(used, later, 0)
        if flaws is not None:
            means = xp.where(used & (flaws == FORBIDDEN), -np.inf, means)
            faulty |= refuse(
                rules,
                used & (flaws > 0) & (flaws != FORBIDDEN),
                lambda *pair: ahead.flaw(flaws[pair]),
            )
        transition = Staged.of(transition, ahead.stages, means.dtype)
    events = rules.events.size + (ahead.events if ahead else 0)
    cancelled = xp.where(used, cancelled, 0).max() + (ahead.cancelled if ahead else 0)
    parts = inputs.Parts(
        transition,
        means,
        outcomes=outcomes_of(stages),
        averaging=(sum_error(events, means.dtype), cancelled),
        merged=events,
        flaw=lambda row, action: rules.flaw(rules.state_of(row), action),
        invalid=faulty | ~are_sound(stages),
    )
    return parts, arrays | {"states": rules.states.space, "actions": rules.actions.space}


def _transition(
    stages: Sequence[Rules], known: Any, used: Any, pairs: Any, tabulate: bool | None
) -> tuple[Transition, Ahead | None]:
    """The first stage, and any that follow. `known` covers the pairs in use, and is concrete."""
    rules, streamed = stages[0], tabulate is False
    if len(stages) == 1 and not streamed and (factored := structure.factored(rules, used)):
        return factored, None
    ahead = follow_stages(stages, tabulate)
    if not streamed and (sharing := structure.sharing(rules, used)):
        return shared(rules, sharing, ahead, tabulate)
    row = rules.programs
    scale: Any = np.ones(pairs.shape, row.weights.output.dtype)
    square = not ahead.stages
    first: Any = Generated(row.successors, row.weights, *to_device((pairs, scale)), square=square)
    if not streamed:
        first = tabulated(first, known, bool(tabulate), np.arange(pairs.size, dtype=np.int32))
    return first, None if square else ahead


def shared(
    rules: Rules, sharing: structure.Sharing, ahead: Ahead, tabulate: bool | None
) -> tuple[Transition, Ahead]:
    ahead = ahead.before_rules(rules, sharing.pairs, sharing.used, tabulate, pays=False)
    return sharing.lookups[0], functools.reduce(Ahead.before, sharing.lookups[:0:-1], ahead)


def outcomes_of(stages: Sequence[Rules]) -> Any:
    if len(stages) > 1:
        return Paths.of(stages)
    rules, axes = stages[0], stages[0].states.axes
    carried = [name for name in rules.states.shocks if name not in rules.drawn]
    shocks = [(rules.states.index({name: 1}), len(axes[name])) for name in carried]
    numbers = np.array(shocks, np.int32).reshape(-1, 2), np.int32(rules.actions.size)
    varies = structure.pays_by_event(rules) or rules.termination is not None
    paying = _outcomes if varies else _level_outcomes
    return jax.tree_util.Partial(paying, rules.programs._replace(chances=None), *numbers)


def pays_its_mean(outcomes: Any) -> bool:
    """Whether every step is known to pay its pair's mean reward."""
    return outcomes is None or getattr(outcomes, "func", None) in (realised.mean, _level_outcomes)


def _level_outcomes(*arguments: Any) -> tuple[Array, Array]:
    return _outcomes(*arguments)


def _outcomes(
    row: Any,
    shocks: Int[Array, "M 2"],
    num_actions: Index,
    state: Index,
    action: Index,
    successor: Index,
) -> tuple[Float[Array, " E"], Float[Array, " E"]]:
    """`shocks` holds the stride and size of each Markov axis that moves after the reward."""
    pair, (strides, sizes) = state * num_actions + action, shocks.T
    moved = strides * (successor // strides % sizes - state // strides % sizes)
    reached = (row.successors(pair) == successor - moved.sum()) & (successor >= 0)
    rewards = row.rewards(pair)
    weights = jnp.where(reached, row.weights(pair), 0).reshape(len(rewards), -1).sum(1)
    return jnp.where(weights > 0, rewards, 0), weights


def refuse(rules: Rules, broken: Bool[Any, "S A"], flaw: Callable[[int, int], str]) -> Any:
    """Raise for the first broken pair. If they are traced, tell whether there is one."""
    if is_traced(broken) or not (broken := np.asarray(broken)).any():
        return broken.any()
    row, action = divmod(int(broken.argmax()), rules.actions.size)
    pair = int(rules.state_of(row)), action
    with jax.core.eval_context():
        raise ValueError(
            f"{describe_pair(rules.states.space, rules.actions.space, *pair)} {flaw(*pair)}"
        )


def _step_faults(rules: Rules, allowed: Any, pairs: np.ndarray) -> Bool[Any, ""]:
    if not rules.is_risky:
        return np.False_
    faults = fetch(worst_faults(rules.program(rules.faults), to_device(pairs)))
    return refuse(rules, allowed & (faults > 0), rules.flaw)


def _read(rules: Rules, name: str, option: Any) -> Traced | Array:
    if name in _TIMING and not callable(option):
        return inputs.owned(inputs.floats(name, option))
    if not callable(option):
        return inputs.owned(read_option(name, option, rules.states.space, rules.actions.size))
    traced = rules.trace(name, lambda *named: jnp.asarray(option(*named)), 1 + (name in _OF_PAIRS))
    if traced.shapes.shape:
        raise ValueError(f"{name} must return one value, not shape {traced.shapes.shape}")
    return traced


def as_array(rules: Rules, name: str, option: Traced | Array) -> Array:
    if not isinstance(option, Traced):
        return option if rules.block is None else option[rules.state_of(np.arange(rules.shape[0]))]
    table = _everywhere(rules, name, option)
    if name in _TIMING or rules.block is not None:
        return table
    return read_option(name, table, rules.states.space, rules.actions.size)


def _everywhere(rules: Rules, name: str, function: Callable[..., Any], pairs: Any = None) -> Any:
    """An option's function at every state or pair, or at the `pairs` that stand in for them."""
    count = 1 + (name in _OF_PAIRS)
    shape = rules.shape[:count]

    def at(index: Index) -> Any:
        pair = rules.split(index) if count == 2 else (rules.state_of(index), 0 * index)
        return function(*rules.arguments(*pair)[:count])

    indices = np.arange(np.prod(shape), dtype=np.int32) if pairs is None else pairs.ravel()
    return evaluate(Program.trace(at, np.int32(0)), indices).reshape(shape)


def option_faults(rules: Rules, options: Options, matters: dict[str, Any]) -> Bool[Any, ""]:
    """Raise for a fault in a function where it matters. If traced, tell whether there is one."""
    found: Any = np.False_
    for name, option in options.items():
        if isinstance(option, Traced) and option.risks:
            faults = _everywhere(rules, name, lambda *named, of=option: of.marked(*named).faults)
            if is_traced(faults := xp.where(matters.get(name, True), faults, 0)):
                found |= faults.any()
            elif (faults := np.asarray(faults)).any():
                row, *action = first = np.unravel_index(np.argmax(faults > 0), faults.shape)
                spaces = rules.states.space, rules.actions.space
                place = describe_pair(*spaces, rules.state_of(row), *action)
                raise ValueError(f"at {place} the function `{name}` {Fault(faults[first])}")
    return found
