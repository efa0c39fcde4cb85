"""Translate between a user's functions of named numbers and flat indices."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxdp._internal.arrays import take
from jaxdp._internal.backends import is_traced, xp
from jaxdp._internal.faults import Fault, Faults
from jaxdp._internal.functions import Traced
from jaxdp._internal.tracing import with_own_constants
from jaxdp.model import inputs
from jaxdp.model.axes import Grid, Index, Location, Product, divide, locate, same_points
from jaxdp.model.named import by_name
from jaxdp.transitions.generated import OUTSIDE
from jaxdp.transitions.program import Program

# An axis, by the kind of its product and its name.
type Source = tuple[str, str]
type Places = dict[str, dict[str, Any]]  # by kind, and then by name


class Row(NamedTuple):
    """One pair's events. With interpolation, each has several successors."""

    successors: Int[Array, " K"]
    weights: Float[Array, " K"]
    chances: Float[Array, " E"]
    rewards: Float[Array, " E"]


@dataclass(frozen=True)
class Rules:
    """One stage of a step, as functions of indices. Only the first stage has actions."""

    step: Callable[..., Any]
    chances: Any
    states: Product
    actions: Product
    events: Product
    target: Product  # where it leads. Markov axes stay as they are, unless an event moves them
    termination: Traced | Float[Array, "S A"] | None = None  # shares out the default chances
    padded: bool = False  # whether a grid of actions may repeat its last point
    block: range | None = None  # the states that are built, if not all. The last may repeat
    # The axes whose next value is the very one of an axis with the same points. Tracing fills it.
    _copies: dict[str, Source] = field(default_factory=dict, init=False)

    @functools.cached_property
    def drawn(self) -> dict[str, str]:
        """The Markov axes that move in this stage, and the event that gives each its next value."""
        shocks = self.states.shocks.items()
        return {name: e for name, x in shocks for e, y in self.events.shocks.items() if x is y}

    @property
    def returned(self) -> list[str]:
        return [name for name in self.target.axes if name not in self.target.shocks]

    @property
    def inputs(self) -> list[Source]:
        """The step's arguments, as its trace takes them."""
        return [(x.kind, name) for x in self._products for name in x.axes]

    @property
    def _products(self) -> tuple[Product, ...]:
        return self.states, self.actions, self.events

    def on(self, **products: Product) -> Rules:
        """The same traces on other grids. The functions may read something else by now."""
        return self._changed(**products, padded=True)

    def of_block(self, block: range) -> Rules:
        own = self._changed(block=block)
        own._copies.update(self._copies)
        return own

    def _changed(self, **fields: Any) -> Rules:
        moved = replace(self, **fields)
        vars(moved).update(traced=self.traced, traced_chances=self.traced_chances)
        return moved

    def split(self, pair: Index) -> tuple[Index, Index]:
        row, action = divide(pair, self.actions.size)
        return self.state_of(row), action

    @property
    def shape(self) -> tuple[int, int]:
        """Of the tables that are built."""
        return self.states.size if self.block is None else len(self.block), self.actions.size

    def state_of(self, row: Any) -> Any:
        if self.block is None:
            return row
        return xp.minimum(row + np.int32(self.block.start), np.int32(self.states.size - 1))

    def program(self, function: Callable[[Index, Index], Any]) -> Any:
        """A program of a pair's index s * A + a, for each array that a function returns."""
        _ = self.traced, self.traced_chances  # in the caller's trace, and not in the program's
        return Program.trace_each(lambda pair: function(*self.split(pair)))

    def trace(self, name: str, function: Callable[..., Any], count: int) -> Traced:
        """Trace a function of the first `count` among the state, the action and the event."""
        products = [x for x in self._products[:count] if x.axes]
        corners = [
            [x.named(x.places(np.int64(i * (x.size - 1)))) for x in products] for i in (0, 1)
        ]
        ends = zip(*map(jax.tree.leaves, corners), strict=True)
        intervals = [
            (int(min(pair)), int(max(pair))) if pair[0].dtype.kind == "i" else None for pair in ends
        ]
        traced = Traced(function, *corners[0], intervals=intervals).require_repeatable(name)
        traced.jaxpr = with_own_constants(traced.jaxpr)
        if any(is_traced(x) and x.dtype.kind == "i" for x in traced.jaxpr.consts):
            # An enclosing sweep has to see what becomes of the integers on its axes.
            for corner in corners:
                traced(*corner)
        return traced

    def arguments(self, state: Index, action: Index) -> tuple:
        """The named state and action."""
        return self._named(self._places(state, action))

    @functools.cached_property
    def traced(self) -> Traced:
        """The step, which gives a value for each axis that is `returned`, and then the reward."""

        def outcome(*named: Any) -> tuple[list[Array], Array]:
            result = self.step(*named)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError("step must return two things: the next state and the reward")
            reward = jnp.asarray(result[1])
            if reward.shape or reward.dtype.kind not in "biuf":
                raise TypeError(
                    f"step must return one real number as the reward, not {reward.aval}"
                )
            values = _next_state(result[0], self.target, named[0])
            self._note_copies(values, jax.tree.leaves(named))
            return [_checked(name, self.target.axes[name], x) for name, x in values.items()], reward

        return self.trace("step", outcome, 3)

    def _note_copies(self, values: dict[str, Any], given: list[Array]) -> None:
        axes = [axis for x in self._products for axis in x.axes.values()]
        for name, value in values.items():
            for source, axis, argument in zip(self.inputs, axes, given, strict=True):
                if value is argument and same_points(axis, self.target.axes[name]):
                    self._copies[name] = source

    @functools.cached_property
    def copies(self) -> dict[str, Source]:
        """The axes whose next place is that of an argument."""
        _ = self.traced
        kept = {name: ("state", name) for name in self.target.shocks}
        return kept | {name: ("event", e) for name, e in self.drawn.items()} | self._copies

    @functools.cached_property
    def traced_chances(self) -> Traced | None:
        chances = self.chances
        if not callable(chances):
            return None
        return self.trace("probabilities", lambda *pair: self._shaped(chances(*pair)), 2)

    @property
    def is_risky(self) -> bool:
        """Whether the step or its probabilities need `faults` to be looked for."""
        return bool(self.traced.risks or (self.traced_chances and self.traced_chances.risks))

    def row(self, state: Index, action: Index, along: Collection[str] | None = None) -> Row:
        """Successors are indices into the target, or into some of its axes."""
        places = self._places(state, action)
        chances = self._probabilities(places)
        values, rewards = self._results(self._named(places))
        places["event"] = self.events.places(np.arange(self.events.size, dtype=np.int32))
        flat, weights = jnp.zeros((len(chances), 1), np.int32), chances[:, None]
        inside: Any = True
        for name, axis in self.target.only(along or self.target.axes).axes.items():
            kind, source = self.copies.get(name, ("", ""))
            place, valid, share = (
                Location(places[kind][source]) if kind else locate(axis, values[name])
            )
            flat, inside = (
                flat * len(axis) + jnp.reshape(place, (-1, 1)).astype(np.int32),
                inside & valid,
            )
            if share is not None:
                share = share.astype(weights.dtype)[:, None]
                flat = jnp.hstack([flat, flat + 1])
                weights = jnp.hstack([weights * (1 - share), weights * share])
        successors = jnp.where(jnp.reshape(inside, (-1, 1)), flat, OUTSIDE)
        rewards = rewards.astype(jnp.result_type(np.float32, chances, rewards))
        for name, axis in self.actions.real_axes.items() if self.padded else ():
            repeats = places["action"][name] > jnp.argmax(axis.points)
            rewards = jnp.where(repeats, -np.inf, rewards)
        return Row(successors.ravel(), weights.ravel(), chances, rewards)

    @functools.cached_property
    def programs(self) -> Any:
        """A `Row` of programs."""
        return self.program(self.row)

    def faults(self, state: Index, action: Index) -> Faults:
        """For each event, the fault that reaches the model if the pair is allowed, or 0."""
        places = self._places(state, action)
        named, chances = self._named(places), self._probabilities(places)
        spoiled = jnp.zeros(len(chances), np.int8)
        if self.traced_chances is not None:
            spoiled = self._spread(self.traced_chances.marked(*named).faults)
        values, rewards = self._each_event(self.traced.marked, named)
        faults = functools.reduce(jnp.maximum, [x.faults for x in values], rewards.faults)
        possible = chances != 0
        forbids = (rewards.value == -np.inf) & (rewards.faults == 0)
        forbidden = forbids.all() | jnp.any(forbids & possible & (spoiled == 0))
        return jnp.maximum(faults * possible, spoiled) * ~forbidden

    def flaw(self, state: int, action: int) -> str:
        """Say what is wrong with a pair, as the rest of a sentence."""
        pair = jnp.int32(state), jnp.int32(action)
        row, faults = self.row(*pair), self.faults(*pair)
        values = self._results(self.arguments(*pair))[0]
        outside = (row.successors == OUTSIDE).reshape(self.events.size, -1).any(1)
        chances, unpaid = np.asarray(row.chances), ~(row.rewards < np.inf)
        for event in np.flatnonzero(
            (faults > 0) | ~(chances >= 0) | (chances > 0) & (outside | unpaid)
        ):
            cause = (
                f"with event {self.events.space.describe(int(event))} " if self.events.axes else ""
            )
            if faults[event]:
                return f"{cause}{Fault(int(faults[event]))}"
            if not chances[event] >= 0:
                return f"{cause}has probability {chances[event]:g}"
            for name, x in values.items():
                if not locate(axis := self.target.axes[name], x[event]).inside:
                    return f"{cause}leads to {_beyond(name, axis, x[event].item())}"
            return f"{cause}has a reward that is NaN or +inf"
        return f"has probabilities that sum to {chances.sum():.10g}, not 1"

    def _places(self, state: Index, action: Index) -> Places:
        places = {"state": self.states.places(state), "action": self.actions.places(action)}
        # XLA would otherwise repeat the divisions for every event.
        return lax.optimization_barrier(places) if self.events.axes else places

    def _named(self, places: Places) -> tuple:
        return tuple(x.named(places[x.kind]) for x in (self.states, self.actions) if x.axes)

    def _results(self, named: tuple) -> tuple[dict[str, Array], Array]:
        """For each event, the next state's values and the reward."""
        values, rewards = results = self._each_event(self.traced, named)
        axes = [x.axes for x in self._products]
        if self.events.axes and is_traced(self.traced.jaxpr.consts, axes):
            # A row that pairs share may be taken at a forbidden one, so rewards have no say in it.
            if any(x.dtype.kind == "f" for x in values):
                values = self._where_finite(values, named, results)[0]
            rewards = self._where_finite(results, named, results)[1]
        return dict(zip(self.returned, values, strict=True)), rewards

    def _where_finite(self, judged: Any, named: tuple, results: Any) -> Any:
        """The results, with derivatives only at the events where all of `judged` is finite."""
        sound = functools.reduce(jnp.logical_and, map(jnp.isfinite, jax.tree.leaves(judged)))
        # Even a NaN that is discarded would spoil a gradient, so a sound event stands in.
        events = jnp.where(sound, np.arange(self.events.size), jnp.argmax(sound))
        return jax.tree.map(
            lambda x, y: jnp.where(sound, x, y) if x.dtype.kind == "f" else y,
            self._each_event(self.traced, named, events),
            lax.stop_gradient(results),
        )

    def _each_event(self, step: Callable[..., Any], named: tuple, events: Any = None) -> Any:
        if not self.events.axes:
            return jax.tree.map(lambda x: jnp.asarray(x)[None], step(*named))
        events = np.arange(self.events.size) if events is None else events
        each = self.events.named(self.events.places(events))
        return jax.vmap(functools.partial(step, *named))(each)

    def _probabilities(self, places: Places) -> Float[Array, " E"]:
        own = self._own_events
        if self.traced_chances is not None:
            chances = self.traced_chances(*self._named(places))
        elif self.chances is not None:
            chances = self._shaped(self.chances)
        else:
            chances = jnp.full(own.size, 1 / own.size, float) * self._going_on(places)
        chances = self._spread(chances)
        events = self.events.places(np.arange(self.events.size))
        sources = {event: name for name, event in self.drawn.items()}
        for event, axis in self.events.shocks.items():
            row = take(axis.matrix, places["state"][sources[event]] if event in sources else 0)
            chances = chances * take(row, events[event]).astype(chances.dtype)
        return chances

    def _going_on(self, places: Places) -> Float[Array, ""] | float:
        if (ending := self.termination) is None:
            return 1.0
        if callable(ending):
            ending = ending(*self._named(places))
        else:
            pair = self.states.index(places["state"]), self.actions.index(places["action"])
            ending = take(jnp.ravel(ending), pair[0] * self.actions.size + pair[1])
        # Validation judges the termination itself.
        return jnp.where(ending <= 1, 1 - jnp.asarray(ending, float), 0)

    @property
    def _own_events(self) -> Product:
        """The events whose chances `probabilities` gives."""
        return self.events.only(self.events.axes.keys() - self.events.shocks)

    def _spread(self, own: Array) -> Array:
        """An entry for each of those, repeated along the Markov axes."""
        shape = [
            1 if name in self.events.shocks else len(x) for name, x in self.events.axes.items()
        ]
        return jnp.broadcast_to(own.reshape(shape), self.events.shape).ravel()

    def _shaped(self, given: Any) -> Float[Array, " N"]:
        chances, own = inputs.floats("probabilities", given), self._own_events
        if chances.shape not in (own.shape, (own.size,)):
            raise ValueError(
                f"probabilities must have the shape of the events, {own.shape}, not {chances.shape}"
            )
        return jnp.ravel(chances)


def _next_state(given: Any, target: Product, state: Any) -> dict[str, Any]:
    given = given._asdict() if hasattr(given, "_asdict") else given
    if isinstance(given, Mapping):
        # `state._replace(...)` leaves the Markov axes in.
        moved = [x for x in target.shocks if x in given and given[x] is not getattr(state, x)]
        if moved:
            raise ValueError(f"chance moves the Markov axis {moved[0]}, so return no entry for it")
        given = {name: x for name, x in given.items() if name not in target.shocks}
    return by_name(given, [x for x in target.axes if x not in target.shocks], "the next state")


def _checked(name: str, axis: Any, value: Any) -> Array:
    if (value := jnp.asarray(value)).shape:
        raise ValueError(f"the next state must hold one number for {name}, not shape {value.shape}")
    if isinstance(axis, Grid):
        return value.astype(jnp.result_type(value, axis.points))
    if value.dtype.kind not in "biu":
        raise TypeError(
            f"the next state's {name} must be an integer, not {value.dtype}; for real numbers, "
            "make that axis a jaxdp.Grid"
        )
    return value.astype(int)


def _beyond(name: str, axis: Any, value: float) -> str:
    if isinstance(axis, range):
        return f"{name}={value}, outside {axis}"
    if np.isnan(value):
        return f"{name}=NaN"
    return (
        f"{name}={value:.9g}, outside its {axis!r}; widen the grid, forbid the action, or pass "
        "outside='clip'"
    )
