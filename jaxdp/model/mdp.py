"""The model: a pytree that knows no solver."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypedDict, Unpack

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxdp._internal.arrays import pytree, static, take_columns
from jaxdp._internal.backends import is_traced, xp
from jaxdp._internal.compilation import compiled_for
from jaxdp.model import expectation, generation, inputs, validation
from jaxdp.model import outcomes as realised
from jaxdp.model.axes import Axes
from jaxdp.model.entries import Entries
from jaxdp.model.rounding import Rounding
from jaxdp.model.space import Space, SpaceLike
from jaxdp.model.stages import Stage, read_stages
from jaxdp.model.timing import Timing
from jaxdp.transitions import Transition
lazy from jaxdp.model.rates import jump_chain
lazy from jaxdp.model.recipe import Recipe

type TableOrRule = ArrayLike | Callable[..., ArrayLike] | None


class Options(TypedDict, total=False):
    """The keywords that every constructor takes.

    Args:
        mask: [S, A] of bool, True where an action is allowed. A reward of -inf forbids one too.
        terminal: [S] of bool. These states are worth 0, whatever their rows hold.
        termination: [S, A], the probability that the episode ends. Each row sums to the rest.
        start: [S], the distribution of the first state.
        discounts: [S] or [S, A], a factor on the discount of each step, which may pass 1.
        durations: [S, A], or for a dense model [S, A, S']. A step's discount is raised to its
            duration, its reward is paid at its start, and a gain is per unit of time.
        states, actions: labels, or a mapping from axis names to sizes or labels.

    Examples:
        >>> stay_or_go = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
        >>> mdp = jaxdp.MDP.from_dense(
        ...     stay_or_go, [[0, -1], [1, 0]], terminal=[False, True], states=["out", "home"]
        ... )
        >>> print(mdp.rewards[mdp.states.index("home")])
        [0. 0.]
    """

    mask: ArrayLike | None
    terminal: ArrayLike | None
    termination: ArrayLike | None
    start: ArrayLike | None
    discounts: ArrayLike | None
    durations: ArrayLike | None
    states: SpaceLike | None
    actions: SpaceLike | None


@pytree
class MDP:
    """A finite Markov decision process with S states and A actions, whose rewards are maximised.

    Build one with a `from_` constructor and change it with `replace`: both validate. Concrete
    inputs raise ValueError; traced ones fail the solve with `Status.INVALID_MODEL`.

    Examples:
        >>> forest = envs.forest_management()
        >>> forest.num_states, forest.num_actions, forest.actions.label(1)
        (3, 2, 'cut')
        >>> print(forest.rewards[:, 1])
        [0. 1. 2.]
    """

    transition: Transition
    rewards: Float[Array, "*batch S A"]  # expected; 0 where forbidden and in terminal states
    mask: Bool[Array, "*batch S A"]
    terminal: Bool[Array, "*batch S"] | None
    rounding: Rounding
    can_end: bool = static()
    termination: Float[Array, "*batch S A"] | None = None
    start: Float[Array, "*batch S"] | None = None
    # Maps (state, action, successor) to the rewards that such a step may pay and their weights.
    outcomes: Callable[..., tuple[Array, Array]] | None = None
    timing: Timing | None = None  # from `discounts`, `durations` or rates
    # From a table: costs [S, A] by name for `solve_constrained`, and limits for `risk.Intervals`.
    costs: dict[str, Float[Array, "*batch S A"]] | None = None
    limits: Entries | None = None
    absent: Bool[Array, "*batch S"] | None = None  # terminal states that pad a stack or a stage
    states: Space = static(default=None)
    actions: Space = static(default=None)

    # How a model that computes its rewards looks for the best action.
    search: ClassVar[Any] = None
    # What `from_function` made a model with real axes from.
    recipe: ClassVar[Any] = None

    @classmethod
    def from_dense(
        cls, transitions: ArrayLike, rewards: ArrayLike, **options: Unpack[Options]
    ) -> MDP:
        """A model from transitions [S, A, S'] and rewards [S, A] or [S, A, S'].

        Examples:
            >>> stay_or_go = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
            >>> mdp = jaxdp.MDP.from_dense(stay_or_go, [[0, -1], [1, 0]], actions=["stay", "go"])
            >>> mdp.num_states, mdp.actions.index("go")
            (2, 1)
        """
        return cls._build(inputs.dense(transitions, rewards), options)

    @classmethod
    def from_sparse(cls, matrix: Any, rewards: ArrayLike, **options: Unpack[Options]) -> MDP:
        """A model from a matrix (S * A, S) whose row s * A + a is a pair's, and rewards [S, A].

        The matrix is any SciPy sparse format, or `(probabilities, (rows, columns))` with
        probabilities that may be traced. Repeated entries are summed.

        Examples:
            >>> rows, successors = [0, 1, 2, 3], [0, 1, 1, 0]
            >>> mdp = jaxdp.MDP.from_sparse((np.ones(4), (rows, successors)), [[0, -1], [1, 0]])
            >>> print(jaxdp.q_values(mdp, [8.0, 10.0], 0.9).round(3))
            [[ 7.2  8. ]
             [10.   7.2]]
        """
        parts = inputs.sparse(matrix, rewards, options.get("mask"), options.get("terminal"))
        return cls._build(parts, options)

    @classmethod
    def from_rates(cls, rates: Any, reward_rates: ArrayLike, **options: Unpack[Options]) -> MDP:
        """A model in continuous time, from rates [S, A, S'] or sparse, and reward rates [S, A].

        The diagonal is ignored, and a discount is per unit of time. An action is chosen at each
        jump. A pair with no rate jumps to its own state, at the lowest rate of the others.

        Examples:
            >>> breaks_and_mends = [[[0.0, 0.5]], [[4.0, 0.0]]]
            >>> machine = jaxdp.MDP.from_rates(breaks_and_mends, [[10.0], [-8.0]])
            >>> print(machine.rewards[:, 0])  # until the next jump
            [20. -2.]
        """
        parts, timing = jump_chain(rates, reward_rates, options)
        return cls._build(parts, options | {"durations": timing})  # type: ignore[arg-type]

    @classmethod
    def from_factored(
        cls,
        post_states: Sequence[ArrayLike],
        matrices: Sequence[ArrayLike | None],
        rewards: ArrayLike,
        **options: Unpack[Options],
    ) -> MDP:
        """A model in which the action acts first, and chance then moves each axis on its own.

        For each state axis, `post_states` holds the index that the action leads to and `matrices`
        the probabilities [that index, next index], or None if chance leaves the axis alone.
        Indices, rewards and options may keep the state's axes apart, as [*state shape, A], and
        indices broadcast to that shape.

        Examples:
            >>> stock, weather, kept = np.ix_(range(3), range(2), range(3))
            >>> mdp = jaxdp.MDP.from_factored(
            ...     post_states=(kept, weather),
            ...     matrices=(None, [[0.9, 0.1], [0.2, 0.8]]),
            ...     rewards=stock + weather - kept,
            ...     mask=kept <= stock + weather,
            ... )
            >>> mdp.state_shape, mdp.num_actions
            ((3, 2), 3)
        """
        parts = inputs.factored(post_states, matrices, rewards, options.get("states"))
        return cls._build(parts, options)

    @classmethod
    def from_function(
        cls,
        step: Callable[..., tuple[Any, ArrayLike]],
        *,
        states: Axes,
        actions: Axes,
        events: Axes | None = None,
        probabilities: TableOrRule = None,
        mask: TableOrRule = None,
        terminal: TableOrRule = None,
        termination: TableOrRule = None,
        start: TableOrRule = None,
        discounts: TableOrRule = None,
        durations: TableOrRule = None,
        then: Sequence[Stage] = (),
        monotone: Mapping[str, str] | None = None,
        tabulate: bool | None = None,
        mesh: Mesh | None = None,
    ) -> MDP:
        """A model from a JAX function that takes one step.

        Args:
            step: `step(state, action, event)` gets named tuples of numbers, and returns the next
                state and the reward. The next state is a dict, `state._replace(...)`, the
                numbers in order, or the number of the only axis, and leaves out Markov axes.
                Without `events` it is `step(state, action)`.
            states: a mapping from names to sizes, ranges, a `Grid` or a `Markov`, as are `actions`
                and `events`.
            probabilities: an array in the shape of the events, or a function of (state, action)
                that returns one. By default the events share equally what `termination` leaves.
            mask: a function of (state, action), True where the action is allowed. A reward of
                -inf forbids one too. This and the next five may also be arrays; see `Options`.
            terminal: a function of the state, True where the episode is over.
            termination: a function of (state, action), the probability of ending with no reward.
            start: a function of the state, the probability of starting there.
            discounts, durations: functions of (state, action).
            then: later stages of the step. Each function returns the state of the next `Stage`,
                and the last the model's. Their rewards add up.
            monotone: `{state axis: action axis}`, if the best action never falls as that state
                rises. Many actions are then searched by bisection.
            tabulate: store the transitions, or compute them anew at each use, which is slower.
                By default they are stored if they fit.
            mesh: give the model as `shard` would, with each device building only its share. The
                transitions are then stored only with `tabulate=True`.

        Examples:
            >>> def step(state, action, event):
            ...     shelf = jnp.minimum(state.stock + action.order, 2)
            ...     sold = jnp.minimum(shelf, event.demand)
            ...     return {"stock": shelf - sold}, 4.0 * sold - action.order
            >>> shop = jaxdp.MDP.from_function(
            ...     step, states={"stock": 3}, actions={"order": 2}, events={"demand": 2}
            ... )
            >>> print(shop.rewards[0])  # of an empty shop
            [0. 1.]
        """
        first = Stage(step, states=states, events=events, probabilities=probabilities)
        stages, given = generation.read_options(
            read_stages(first, actions, then),
            1 if mesh is None else mesh.size,
            mask=mask,
            terminal=terminal,
            termination=termination,
            start=start,
            discounts=discounts,
            durations=durations,
        )
        recipe = Recipe(stages, given, monotone, tabulate)
        return recipe.build() if mesh is None else recipe.build_on(mesh)

    @classmethod
    def from_transition(
        cls, transition: Any, rewards: ArrayLike, **options: Unpack[Options]
    ) -> MDP:
        """A model from any pytree with a method `expect(values [S]) -> [S, A]` that is linear.

        Examples:
            >>> from typing import NamedTuple
            >>> class Ring(NamedTuple):
            ...     def expect(self, values):
            ...         return jnp.stack([values, jnp.roll(values, -1)], axis=1)
            >>> ring = jaxdp.MDP.from_transition(Ring(), np.zeros((3, 2)), actions=["stay", "go"])
            >>> print(jaxdp.q_values(ring, [0.0, 2.0, 4.0], 0.5)[:, 1])
            [1. 2. 0.]
        """
        return cls(**expectation.own_transition(transition, rewards, **_known(options)))

    @classmethod
    def _build(cls, parts: inputs.Parts, options: Options) -> MDP:
        return cls(**validation.validated(parts, **_known(options)))

    def replace(self, *, rewards: ArrayLike | None = None, **options: Unpack[Options]) -> MDP:
        """A validated copy with other rewards or options.

        What was not in use is gone, so `mask` and `terminal` can only add to the forbidden
        actions and the terminal states.

        Examples:
            >>> forest = envs.forest_management()
            >>> print(forest.replace(rewards=2 * forest.rewards).rewards[2])
            [8. 4.]
        """
        if self.search is not None:
            return self.stored().replace(rewards=rewards, **options)
        kept: Any = {name: getattr(self, name, None) for name in Options.__optional_keys__}
        if (timing := self.timing) is not None:
            if timing.exponential and (rewards is not None or "durations" in options):
                raise ValueError(
                    "to change the rewards or durations of rates, use from_rates again"
                )
            kept |= {"discounts": timing.discounts, "durations": timing}
        if self.batch_shape:
            raise ValueError("replace takes one model; use jax.vmap over a batch of models")
        sizes = self.states, self.num_actions
        parts = inputs.Parts(self.transition, self.rewards, self.outcomes, self.rounding[1:])
        if rewards is not None:
            parts = inputs.Parts(self.transition, inputs.floats("rewards", rewards, self.rewards))
        if (mask := options.pop("mask", None)) is not None:
            kept["mask"] = _merged(
                xp.logical_and, self.mask, validation.read_option("mask", mask, *sizes)
            )
        if (terminal := options.pop("terminal", None)) is not None:
            ended = validation.read_option("terminal", terminal, *sizes)
            kept["terminal"] = _merged(xp.logical_or, self.terminal, ended)
        if "termination" not in options:
            parts = parts._replace(row_error=self.rounding.rows)
        changed = self._build(parts, kept | options)
        # What made the old model invalid may have been cleaned out of its arrays.
        rows = jnp.maximum(changed.rounding.rows, self.rounding.rows)
        return dataclasses.replace(
            changed,
            rounding=changed.rounding._replace(rows=rows),
            costs=self.costs,
            limits=self.limits,
            absent=self.absent,
        )

    def with_outcomes(self, outcomes: Callable[..., tuple[Array, Array]], *arrays: Any) -> MDP:
        """Say what episodes really earn, where `rewards` holds only the mean.

        `outcomes(*arrays, state, action, successor)` returns the rewards that such a step may pay
        and their relative weights. The successor is -1 if `termination` ends the episode.

        Examples:
            >>> def double_or_nothing(means, state, action, successor):
            ...     return jnp.array([0, 2]) * means[state, action], jnp.ones(2)
            >>> forest = envs.forest_management()
            >>> gamble = forest.with_outcomes(double_or_nothing, forest.rewards)
            >>> print(np.unique(jaxdp.simulate(gamble, [0, 0, 0], max_steps=1, start=2).returns))
            [0. 8.]
        """
        paying = realised.from_function(outcomes, arrays, self.batch_shape + self.transition.shape)
        return dataclasses.replace(self, outcomes=paying)

    def bare(self) -> MDP:
        """The model without what solvers ignore, so that none of that can cause a compilation."""
        return MDP(
            self.transition, self.rewards, self.mask, self.terminal, self.rounding, self.can_end
        )

    def stored(self) -> MDP:
        """The model with its rewards in a table, which one with many actions lacks.

        Examples:
            >>> print(envs.forest_management().stored().rewards[2])
            [4. 2.]
        """
        return self

    def paid(
        self, actions: Int[Array, "S ..."]
    ) -> tuple[Float[Array, "S ..."], Bool[Array, "S ..."]]:
        """Each state's entries of `rewards`, and of `mask`, at one action or several."""
        columns = actions.reshape(len(actions), -1)
        rewards, mask = (take_columns(x, columns) for x in (self.rewards, self.mask))
        return rewards.reshape(actions.shape), mask.reshape(actions.shape)

    def start_distribution(self) -> Float[Array, " S"]:
        """`start`, or else the uniform distribution over the states that are not terminal.

        Examples:
            >>> print(envs.corner_grid(2).start_distribution())
            [0.  0.5 0.5 0. ]
        """
        return _uniform(self.terminal, self.num_states) if self.start is None else self.start

    @property
    def num_states(self) -> int:
        return self.transition.shape[0]

    @property
    def num_actions(self) -> int:
        return self.transition.shape[1]

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.states.shape

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes that `stack` or `vmap` added."""
        return self.rounding.rows.shape

    @property
    def dtype(self) -> Any:
        return self.rounding.rows.dtype

    def __repr__(self) -> str:
        if not hasattr(getattr(self.rounding, "rows", None), "shape"):
            return object.__repr__(self)
        batch = f"batch {self.batch_shape} of " if self.batch_shape else ""
        kind = type(self.transition).__name__.lower()
        spaces = self.states, self.actions
        labels = "".join(f"; {space}" for space in spaces if space and not space.is_plain)
        return (
            f"MDP({batch}{self.num_states:,} states, {self.num_actions:,} actions, "
            f"{kind}, {self.dtype}{labels})"
        )


def _known(options: Options) -> Options:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unknown keyword {min(unknown)!r}")
    return options


def terminal_of(mdp: MDP) -> Bool[np.ndarray, " S"]:
    """Which states of a concrete model are terminal, on the host."""
    return np.zeros(mdp.num_states, bool) if mdp.terminal is None else np.asarray(mdp.terminal)


@compiled_for("size")
def _uniform(terminal: Bool[Array, " S"] | None, size: int) -> Float[Array, " S"]:
    weights = jnp.ones(size) if terminal is None else jnp.where(terminal & ~terminal.all(), 0, 1.0)
    return (weights / weights.sum()).astype(float)


def _merged(operation: Callable[[Any, Any], Array], old: Array | None, new: Array) -> Array:
    # NumPy keeps concrete flags concrete inside a caller's `jit`.
    return new if old is None else operation(old if is_traced(old) else np.asarray(old), new)
