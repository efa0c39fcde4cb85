"""What a solve returns, and how it fails."""

import dataclasses
import enum
from typing import Any, Self

import numpy as np
from jaxtyping import Array, Bool, Float, Int
lazy import pandas as pd
lazy import xarray as xr

from jaxdp._internal.arrays import pytree, static
from jaxdp.model import Space
lazy from jaxdp.solvers import datasets, reading

ANSWERS = "gain", "values", "policy", "log_policy", "choices"


class Status(enum.IntEnum):
    """How a solve ended.

    >>> result = jaxdp.solve(envs.forest_management(), 0.9, tolerance=1e-30, throw=False)
    >>> jaxdp.Status(int(result.status))
    <Status.PRECISION_LIMIT: 2>
    """

    # Files and sweep stores hold these numbers, so a new status takes the next one.
    CONVERGED = 0, "the error bound meets its target"
    ITERATION_LIMIT = 1, "raise max_iterations, or use the default method"
    PRECISION_LIMIT = (
        2,
        "rounding keeps the error bound above its target; ask for a larger tolerance, lower the "
        "discount, or replace any input that is float32",
    )
    UNDEFINED_TOTAL = (
        3,
        "at discount 1, play can go on for ever with rewards that add up to no one limit; make it "
        "end, as by marking absorbing states terminal, or use a discount below 1",
    )
    INVALID_MODEL = (
        4,
        "a model, policy or risk that is traced, or too large to check when built, has a negative "
        "or NaN entry, probabilities that do not sum to 1, a step off its axes, or no allowed "
        "action; build it from concrete numbers, and with at most 1e8 pairs, to see where",
    )
    INVALID_SETTING = (
        5,
        "the discount must lie in [0, 1], the tolerance and temperature be positive, and initial "
        "values be finite",
    )
    NEEDS_PLAIN_DISCOUNT = (
        6,
        "play here need not end, which takes the total-reward solver; pass the discount 1 as a "
        "plain number, not a traced one, and leave history off",
    )
    ILL_CONDITIONED = (
        7,
        "the chain takes so long to mix or to end that rounding hides this answer; raise its "
        "smallest probabilities, lower the discount, or treat its weakly joined parts one by one",
    )
    INFEASIBLE = 8, "no policy meets all the budgets"
    INFINITE_HORIZON = (
        9,
        "under some policy the products of the steps' discounts do not die out, or too slowly to "
        "prove, so values need not be finite; lower the discounts, or forbid those actions",
    )

    _remedy: str

    def __new__(cls, code: int, remedy: str = "") -> Self:
        status = int.__new__(cls, code)
        status._value_, status._remedy = code, remedy
        return status

    @property
    def explanation(self) -> str:
        """The cause, and what to do about it.

        >>> jaxdp.Status.ITERATION_LIMIT.explanation
        'iteration limit: raise max_iterations, or use the default method'
        """
        return f"{self.name.lower().replace('_', ' ')}: {self._remedy}"


# The status of a solve that needs more than its program holds. No caller ever sees it.
UNFINISHED = -1


class SolveError(RuntimeError):
    """A solve missed its target. Under a JAX transformation, JAX wraps it in its own error.

    >>> try:
    ...     jaxdp.solve(envs.forest_management(), 0.9, tolerance=1e-30)
    ... except jaxdp.SolveError as error:
    ...     print(error.status.name)
    PRECISION_LIMIT
    """

    def __init__(self, message: str, status: Status = Status.INVALID_MODEL) -> None:
        super().__init__(message)
        self.status = status


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a solve. To go on, pass `result.values` as `initial_values`.

    >>> mdp = envs.forest_management()
    >>> try:
    ...     result = jaxdp.solve(mdp, 0.9)
    ... except jaxdp.Interrupted as stop:
    ...     result = jaxdp.solve(mdp, 0.9, initial_values=stop.result.values)
    >>> print(result.values.round(2))
    [26.24 29.48 33.48]
    """

    def __init__(self, result: Result) -> None:
        super().__init__(
            f"stopped after {int(result.iterations):,} iterations, with an error of at most "
            f"{float(result.error_bound):.3g}"
        )
        self.result = result


@pytree
class History:
    """What the solve would have returned after each iteration.

    Rows after the last iteration, which only batched and traced solves have, hold NaN and -1.

    >>> history = jaxdp.solve(envs.forest_management(), 0.9, history=True).history
    >>> print(history.policy[0], history.policy[-1])
    [0 1 0] [0 0 0]
    """

    values: Float[Array, "*batch N S"]
    policy: Int[Array, "*batch N S"]
    error_bound: Float[Array, "*batch N"]


@pytree
class Result:
    """A solution, with max |values - true values| ≤ error_bound.

    >>> result = jaxdp.solve(envs.forest_management(), 0.9)
    >>> print(result.values.round(2), result.policy, result.error_bound < 1e-8)
    [26.24 29.48 33.48] [0 0 0] True
    """

    # `valued` and `decided` are the batch's axes, and then a finite horizon's T + 1 and T times.
    values: Float[Array, "*valued S"]
    policy: Int[Array, "*decided S"] | Float[Array, "*decided S A"]
    error_bound: Float[Array, "*batch"]
    status: Int[Array, "*batch"]
    iterations: Int[Array, "*batch"]
    discount: Float[Array, "*batch"]
    history: History | None = None
    log_policy: Float[Array, "*decided S A"] | None = None  # from the soft solvers
    gain: Float[Array, "*batch S"] | None = None  # from `solve_average`; the bound is then its own
    # With taste shocks or a `Mixture`, the action that each probability is of, or -1 for none.
    choices: Int[Array, "*decided S A"] | None = None
    horizon: int | None = static(default=None)  # from `solve_finite`
    # Whether the bound rests on a model's `monotone`, which only a spread of states has checked.
    assumed: bool = static(default=False)
    risk: str | None = static(default=None)  # the name of the measure, if there was one
    states: Space = static(default=None)
    actions: Space = static(default=None)

    @property
    def converged(self) -> Bool[Array, "*batch"]:
        """Whether the error bound met its target.

        >>> print(jaxdp.solve(envs.forest_management(), 0.9).converged)
        True
        """
        return self.status == Status.CONVERGED.value

    def stage(self, time: int) -> Result:
        """The values and the decision of a finite horizon at one time, with that time's labels.

        >>> plan = jaxdp.solve_finite(envs.forest_management(), 3)
        >>> print(plan.stage(0).policy, plan.stage(2).policy)
        [0 0 0] [0 1 0]
        """
        if self.horizon is None or self.values.ndim == self.status.ndim + 1:
            raise ValueError("only a finite horizon that was solved with stages=True has stages")
        if not 0 <= time < self.horizon:
            raise ValueError(f"a horizon of {self.horizon} has no decision at time {time}")
        place = (slice(None),) * self.status.ndim + (time,)
        fields: Any = {name: x[place] for name in ANSWERS if (x := getattr(self, name)) is not None}
        fields |= {"states": self.states.at_time(time), "actions": self.actions.at_time(time)}
        return dataclasses.replace(self, **fields, horizon=self.horizon - time)

    def at(self, **state: Any) -> dict[str, Array]:
        """`values`, and the action on each of its axes, at a state that is given by name.

        Between the points of a continuous axis both are interpolated, but an action whose labels
        are not floats is the nearest point's. A policy of probabilities comes as `policy`, and with
        `choices` it and the actions have a last axis of options. Arrays broadcast, and their axes
        follow those of the batch and of time.

        >>> found = jaxdp.solve(envs.forest_management(), 0.9).at(age=1)
        >>> print(f"{found['action']} {found['values']:.2f}")
        wait 29.48
        """
        return reading.at(self, state)

    def labelled(self, leading: int | None = None) -> dict[str, tuple[dict[str, Any], np.ndarray]]:
        """Each field with its states unfolded, and the labels of its axes after the batch's.

        >>> jaxdp.solve(envs.forest_management(), 0.9).labelled()["policy"]
        ({'age': range(0, 3)}, array([0, 0, 0], dtype=int32))
        """
        return datasets.labelled(self, leading)

    def to_xarray(self) -> xr.Dataset:
        """The fields, but for the history, over `batch_0`, ..., `time` and the state axes.

        `policy` holds indices, and a variable named after each action axis holds their labels.
        A policy of probabilities has the dimension `action`, with those labels as coordinates.
        With `choices` it has the dimension `option`, and the labels are of those. An axis whose
        name is taken gets an underscore after it. A grid that changes with time has its points in
        a coordinate that ends in `_points`.

        >>> dataset = jaxdp.solve(envs.forest_management(), 0.9).to_xarray()
        >>> dataset["action"].sel(age=2).item()
        'wait'
        """
        return datasets.to_xarray(self)

    def to_pandas(self) -> pd.DataFrame:
        """`to_xarray` as a frame, with a row for each combination of its dimensions.

        >>> frame = jaxdp.solve(envs.forest_management(), 0.9).to_pandas()
        >>> frame["values"].round(2).to_dict()
        {0: 26.24, 1: 29.48, 2: 33.48}
        """
        dataset = self.to_xarray()
        return dataset.to_dataframe(dataset["policy"].dims)

    def __repr__(self) -> str:
        try:
            name = "values" if self.gain is None else "gain"
            values, status = np.asarray(getattr(self, name)), np.asarray(self.status)
            counts = zip(*np.unique(status, return_counts=True), strict=True)
            endings = ", ".join(
                f"{count:,} " * bool(status.ndim) + Status(code).name.lower()
                for code, count in counts
            )
            criterion = "average reward" if name == "gain" else f"discount {_span(self.discount)}"
            if self.horizon is not None:
                criterion += f", horizon {self.horizon:,}"
            criterion += f", {self.risk}" if self.risk else ""
            return (
                f"Result({endings}; {criterion}; {name} {values.shape} {_span(values, 6)}, "
                f"error ≤ {np.max(np.asarray(self.error_bound)):.2g}"
                f"{' if monotone as declared' * self.assumed}, "
                f"{np.max(np.asarray(self.iterations)):,} iterations)"
            )
        except TypeError, ValueError:  # traced, or holding something other than a solution
            return f"Result(values={self.values!r}, ...)"


def _span(array: Any, digits: int | None = None) -> str:
    """The range of some numbers. NaN, which stands for a failed solve, hides no others."""
    low, high = (
        str(x) if digits is None else f"{x:.{digits}g}"
        for x in (extreme.reduce(np.asarray(array), None) for extreme in (np.fmin, np.fmax))
    )
    return low if low == high else f"from {low} to {high}"
