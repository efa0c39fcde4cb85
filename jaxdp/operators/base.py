"""The operator interface: `backup`, `linearise` and `certify`, and defaults for the rest."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from jaxdp.linear import System

type Values = Float[Array, " S"]
type Solve = Callable[[System, Values], Values]

# By default an error must be within this share of the answer's size.
RELATIVE_TARGET = 1e-8
# And in each state, within this share of the values that best play can reach from there.
STATE_TARGET = 1e-6
# Where rounding rules that out, a bound up to this share of its scale still counts.
COARSEST_TARGET = 1e-2


class Backup(NamedTuple):
    """Values, their image under the operator, and the choice that attains it."""

    values: Float[Array, "*parts S"]  # the long run has two parts, a gain and a bias
    best: Float[Array, "*parts S"]
    policy: Shaped[Array, "..."]


class Bounds(NamedTuple):
    """The fixed point lies within `error` of `backup.best + shift`."""

    shift: Float[Array, ""]
    error: Float[Array, ""]
    size: Float[Array, ""]  # of the answer, to which the default target is relative
    scale: Float[Array, ""]  # what a bound is compared with once rounding rules that target out
    residual: Float[Array, ""]
    slack: Float[Array, ""]  # the most that rounding can hide in the residual
    noise: Float[Array, ""]  # a residual too small to be worth reducing
    undiscounted: Bool[Array, ""]
    # From every state, best play reaches a value of at least this size, or earns nothing.
    least: Float[Any, ""] = np.float32(np.inf)


class Equation(abc.ABC):
    """A pytree whose solution is a fixed point: what the rule for derivatives needs."""

    @abc.abstractmethod
    def follow(self, values: Values, policy: Array) -> Backup:
        """The backup at a fixed point with this policy, in a form quick to differentiate."""

    @abc.abstractmethod
    def solve_linearised(self, backup: Backup, change: Values, solve: Solve) -> Values:
        """How the fixed point moves when the backup changes, given a way to solve systems."""


class Operator(Equation):
    """A pytree that maps values to values, and whose fixed point is wanted."""

    # The fields that hold one number for each solve. Arrays of them make a batch.
    numbers: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def backup(self, values: Values) -> Backup: ...

    @abc.abstractmethod
    def linearise(self, backup: Backup) -> System:
        """The system whose `carry` is the derivative of the backup in its values."""

    @abc.abstractmethod
    def certify(self, backup: Backup) -> Bounds:
        """What one backup proves, however its values were found."""

    @abc.abstractmethod
    def from_zero(self) -> Backup:
        """The backup of zero values."""

    @property
    @abc.abstractmethod
    def work(self) -> int:
        """Roughly how many multiplications a backup does."""

    @property
    def chooses(self) -> bool:
        """Whether the linear system can change from one backup to the next."""
        return True

    def flaws(self) -> tuple[Any, Any]:
        """Whether the model is invalid, and whether one of `numbers` is."""
        return np.False_, np.False_

    def start_from(self, values: Values) -> Backup:
        """If the answer is all zeros, no other start would ever come within a share of it."""
        return self.backup(self.centre(jnp.where(jnp.all(self.from_zero().best == 0), 0, values)))

    def head_start(self) -> Backup:
        """The most useful backup that is cheap to make."""
        return self.from_zero()

    def centre(self, values: Values) -> Values:
        """Drop the common level of the values where it cancels, and the rounding that it brings."""
        return values

    def for_many_backups(self) -> Operator:
        return self

    def for_direct_solve(self, backup: Backup, bounds: Bounds, previous: Array) -> Backup:
        """A backup as good as this one, whose exact evaluation is worth more."""
        return backup

    def follow(self, values: Values, policy: Array) -> Backup:
        return self.backup(values)

    def solve_linearised(self, backup: Backup, change: Values, solve: Solve) -> Values:
        return solve(self.linearise(backup), change)

    def decision(self, backup: Backup) -> dict[str, Array]:
        """The fields of a result that say what to do."""
        return {"policy": backup.policy}

    def answer(self, backup: Backup, bounds: Bounds) -> dict[str, Array]:
        """The fields of a result that `bounds` is about."""
        return {"values": backup.best + bounds.shift}
