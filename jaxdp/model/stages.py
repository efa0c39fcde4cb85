"""Chance in stages: what follows a model's first step, and what that pays."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal.arrays import pytree
from jaxdp._internal.backends import fetch, is_traced, numpy_or_jit, stop_gradient, to_device, xp
from jaxdp.model import inputs
from jaxdp.model.axes import Axes, Index, Markov, Product
from jaxdp.model.means import mean_rewards, worst_faults
from jaxdp.model.rules import Rules
from jaxdp.model.validation import sum_tolerance
from jaxdp.transitions import Factored, Transition
from jaxdp.transitions.categorical import draw
from jaxdp.transitions.generated import Generated, only
from jaxdp.transitions.program import Program
from jaxdp.transitions.staged import normalised
from jaxdp.transitions.tabulation import tabulated

# The label of a row whose reward is -inf. Lower ones number the rows that are unsound.
FORBIDDEN = np.iinfo(np.int32).max


@dataclass(frozen=True)
class Stage:
    """A later stage of a step, for `MDP.from_function(then=[...])`.

    Args:
        step: `step(state, event)` returns the next stage's state, or the model's, and a reward.
        states: the axes of what the stage before returns. The model's Markov axes come with them.
        events: as for the model, and so are `probabilities`, but as a function of the state alone.

    Examples:
        >>> sales = jaxdp.Stage(
        ...     lambda state, event: (0, 3.0 * jnp.minimum(state.loaves, event.demand)),
        ...     states={"loaves": 3},
        ...     events={"demand": 3},
        ... )
        >>> bakery = jaxdp.MDP.from_function(
        ...     lambda state, action: (action.bake, -1.0 * action.bake),
        ...     states={"day": 1},
        ...     actions={"bake": 3},
        ...     then=[sales],
        ... )
        >>> print(bakery.rewards.round(2))
        [[0. 1. 1.]]
    """

    step: Callable[..., Any]
    _: KW_ONLY
    states: Axes
    events: Axes | None = None
    probabilities: Any = None


def read_stages(first: Stage, actions: Axes, later: Sequence[Stage]) -> list[Rules]:
    if not isinstance(later, Sequence) or not all(isinstance(x, Stage) for x in later):
        raise TypeError("`then` must be a list of jaxdp.Stage")
    model, stages = Product.of(first.states, "state"), [first, *later]
    spaces = [model]
    for stage in later:
        own = Product.of(stage.states, "state")
        if any(x is not model.axes.get(name) for name, x in own.shocks.items()):
            raise ValueError("a stage has the model's Markov axes, and can add none")
        spaces.append(Product("state", {**own.axes, **model.shocks}))
        inputs.check_size(spaces[-1].size, 1)
    rules = [
        Rules(
            stage.step,
            stage.probabilities if callable(stage.probabilities) else _own(stage.probabilities),
            states,
            Product.of(actions, "action") if stage is first else Product("action", {}),
            Product("event", {}) if stage.events is None else Product.of(stage.events, "event"),
            target,
        )
        for stage, states, target in zip(stages, spaces, [*spaces[1:], model], strict=True)
    ]
    events = [event for stage in rules for event in stage.events.shocks.items()]
    for name, event in events:
        owners = [state for state, axis in model.shocks.items() if axis is event]
        if len(owners) > 1:
            raise ValueError(
                f"the event {name} could be the next value of {' or '.join(owners)}; give each of "
                "those axes a Markov object of its own"
            )
        if owners and sum(axis is event for _, axis in events) > 1:
            raise ValueError(
                f"the Markov axis {owners[0]} moves once in a step, so only one event can draw it"
            )
        if not (owners or is_traced(event.matrix) or _has_equal_rows(event)):
            raise ValueError(
                f"the event {name} has rows that differ, so it needs a state to remember its "
                "value; pass the same Markov object among the states"
            )
    return rules


def _own(chances: Any) -> Any:
    return None if chances is None else inputs.owned(inputs.floats("probabilities", chances))


def are_sound(stages: Sequence[Rules]) -> Bool[Any, ""]:
    """Whether the axes that are traced keep the rules that the others were held to."""
    checks = [x.is_sound() for rules in stages for x in (rules.states, rules.actions, rules.events)]
    for rules in stages:
        draws = rules.events.shocks.items()
        checks += [_has_equal_rows(x) for name, x in draws if name not in rules.drawn.values()]
    return functools.reduce(xp.logical_and, checks)


def _has_equal_rows(axis: Markov) -> Bool[Any, ""]:
    matrix = fetch(axis.matrix)
    return xp.allclose(matrix, matrix[:1], 1e-9, 1e-15)


def shocks_stage(rules: Sequence[Rules]) -> Factored | None:
    """The move of the Markov axes that no stage draws."""
    states, drawn = rules[0].states, {name for stage in rules for name in stage.drawn}
    matrices = {name: x.matrix for name, x in states.shocks.items() if name not in drawn}
    if not matrices:
        return None
    places = states.places(np.arange(states.size, dtype=np.int32)[:, None])
    return Factored.build([*places.values()], [*map(matrices.get, states.axes)], states.shape)


class Ahead(NamedTuple):
    """The stages from some point to the end of a step, with an entry for each row of the first."""

    stages: tuple[Transition, ...] = ()
    rewards: Float[Any, " K"] | None = None  # the mean of all that they pay
    flaws: Int[Any, " K"] | None = None  # the highest label of a row that may be reached, or 0
    labelled: tuple[tuple[Rules, Int[np.ndarray, " _"]], ...] = ()  # the pairs of those rows
    cancelled: Float[Any, ""] | float = 0.0
    events: int = 0

    def before(self, stage: Transition) -> Ahead:
        """Put a sound stage that pays nothing in front."""
        rewards, flaws = jax.tree.map(lambda x: x[:, 0], self.seen_through(stage))
        return self._replace(stages=(stage, *self.stages), rewards=rewards, flaws=flaws)

    def seen_through(self, stage: Transition) -> tuple[Any, Any]:
        if self.rewards is None and self.flaws is None:
            return None, None
        return fetch(_through(*to_device((stage, self.rewards, self.flaws))))

    def before_rules(
        self, rules: Rules, pairs: Any, used: Bool[Any, " K"], tabulate: bool | None, pays: bool
    ) -> Ahead:
        """Put the rows of some pairs in front, with their rewards if the stage `pays`."""
        row, at = rules.programs, to_device(pairs[:, None])
        ones: Any = to_device(np.ones(at.shape, row.weights.output.dtype))
        rows = Generated(row.successors, row.weights, at, ones, square=False)
        sums = fetch(_row_sums(stop_gradient(rows)))[:, 0]
        bad = ~(abs(sums - 1) <= sum_tolerance(sums.dtype))
        means: Any = np.zeros((), sums.dtype)
        cancelled = self.cancelled
        if pays:
            means, among = fetch(mean_rewards(*stop_gradient((row.chances, row.rewards)), at))
            means, bad = means[:, 0], bad | ~(means[:, 0] < np.inf)
            if rules.is_risky:
                bad |= fetch(worst_faults(rules.program(rules.faults), at))[:, 0] > 0
        used = used & ~bad & (means != -np.inf)
        labels = sum(len(x) for _, x in self.labelled) + 1 + np.arange(len(pairs), dtype=np.int32)
        flaws = xp.where(means == -np.inf, FORBIDDEN, xp.where(bad, labels, 0))

        if is_traced(rows, row.rewards):
            rows = Generated(
                row.successors, row.weights, only(used[:, None], at), ones, square=False
            )
        stage: Any = (
            rows if tabulate is False else tabulated(rows, used[:, None], bool(tabulate), pairs)
        )
        ahead = self.before(normalised(stage, jnp.result_type(sums, means)))
        if pays:
            if is_traced(row.chances, row.rewards):
                means = mean_rewards(row.chances, row.rewards, rows.pairs)[0][:, 0]
            later = 0 if ahead.rewards is None else ahead.rewards
            ahead = ahead._replace(rewards=xp.where(used, means + later, 0))
            # Means of either sign may cancel in the stages before.
            sizes = xp.where(used, abs(stop_gradient(means)) + among[:, 0], 0)
            cancelled = cancelled + sizes.max()
        flaws = flaws if ahead.flaws is None else xp.maximum(flaws, ahead.flaws)
        return ahead._replace(
            flaws=flaws if is_traced(flaws) or flaws.any() else None,
            labelled=(*self.labelled, (rules, pairs)),
            cancelled=cancelled,
            events=self.events + row.weights.output.size,
        )

    def flaw(self, label: int) -> str:
        """Say what is wrong with a labelled row, as the rest of a sentence about a pair."""
        for rules, pairs in self.labelled:
            if label <= len(pairs):
                state, action = divmod(int(pairs[label - 1]), rules.actions.size)
                if rules.actions.axes:
                    return rules.flaw(state, action)
                place = rules.states.space.describe(state)
                return f"may reach a later stage's state {place}, which {rules.flaw(state, 0)}"
            label -= len(pairs)
        raise IndexError(label)


def follow_stages(rules: Sequence[Rules], tabulate: bool | None) -> Ahead:
    """All that comes after the first stage."""
    shocks = shocks_stage(rules)
    ahead = Ahead() if shocks is None else Ahead((normalised(shocks, shocks.dtype),))
    for stage in rules[:0:-1]:
        everywhere = np.arange(stage.states.size, dtype=np.int32)
        ahead = ahead.before_rules(stage, everywhere, everywhere >= 0, tabulate, pays=True)
    return ahead


@numpy_or_jit
def _row_sums(stage: Transition) -> Float[Array, "K 1"]:
    return stage.row_sums()


@numpy_or_jit
def _through(stage: Transition, rewards: Array | None, flaws: Array | None) -> tuple[Any, Any]:
    return (
        None if rewards is None else stage.expect(rewards),
        None if flaws is None else stop_gradient(stage).highest(flaws).clip(0),
    )


@pytree
class Paths:
    """Realised rewards that depend on the way through the stages, and not just on where it ends."""

    program: Program

    @classmethod
    def of(cls, rules: Sequence[Rules]) -> Paths:
        def play(chance: Float[Array, ""], state: Index, action: Index) -> tuple[Index, Array]:
            bits = lax.bitcast_convert_type(chance, f"int{8 * chance.dtype.itemsize}")
            chances = iter(jax.random.uniform(jax.random.key(bits), (len(rules) + len(axes),)))
            earned: Any = 0
            for stage in rules:
                row = stage.row(state, action)
                entry = draw(next(chances), row.weights)
                state = row.successors[entry].clip(0)
                earned += row.rewards[entry // (len(row.weights) // len(row.rewards))]
            if shocks is not None:
                state = shocks.sampler()(list(chances), state, jnp.int32(0))
            return state, earned

        shocks, axes = to_device(shocks_stage(rules)), rules[0].states.axes
        return cls(
            Program.trace(play, np.zeros((), jnp.result_type(float)), *np.zeros(2, np.int32))
        )

    def play(self, chance: Float[Array, ""], state: Index, action: Index) -> tuple[Index, Array]:
        """A successor and its reward, from a uniform number."""
        return self.program(chance, state, action)

    def __call__(self, *step: Index) -> tuple[Array, Array]:
        raise ValueError("the realised rewards of a model in stages can't be listed by successor")
