"""The transition interface: `expect`, and defaults for everything else that follow from it."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Real, Shaped
lazy from scipy.sparse import csr_array

from jaxdp._internal import varying
from jaxdp._internal.arrays import (
    matmul,
    pytree,
    reshaped,
    row_max,
    row_sum,
    take_columns,
    transpose,
)
from jaxdp._internal.backends import on_host, shareable_zeros, xp
from jaxdp.transitions.blocks import map_blocks
from jaxdp.transitions.categorical import Chance, draw
from jaxdp.transitions.table import Table, every_successor, require_room
lazy from jaxdp.transitions import blended

# Turns expectations into Q-values, given a function that picks their entries from an [S, A] table.
type Score = Callable[[Any, Callable[[Array], Array]], Array]
# A pytree that maps independent uniform numbers, a state and an action to a successor.
type Sampler = Callable[[Sequence[Chance], Int[Array, ""], Int[Array, ""]], Int[Array, ""]]


class Transition(abc.ABC):
    """Probabilities P[s, a, s'], as the linear map from values to their expectations."""

    # Whether every row is held as numbers, so that listing or mixing rows is one pass over them.
    stores_rows: ClassVar[bool] = False
    # False where a risk measure stands for the expectation.
    is_linear: ClassVar[bool] = True

    @abc.abstractmethod
    def expect(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        """Σ P[s, a, s'] values[s'] over s'. Values must be finite."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """The numbers of states and actions."""

    @property
    def dtype(self) -> DTypeLike:
        return float_dtype(self)

    @property
    def holds_rewards(self) -> bool:
        """Whether `expect` of zeros may be other than 0."""
        return not self.is_linear

    def astype(self, dtype: DTypeLike) -> Transition:
        return jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, self)

    @property
    def work(self) -> int:
        """Roughly how many multiplications `expect` does. Solvers weigh their options by it."""
        held = sum(map(np.size, jax.tree.leaves(self)))
        return max(self.shape[0] * self.shape[1] * 16, 2 * held)

    def roundings(self) -> Real[Array, ""] | int:
        """The most roundings that one entry of `expect` can suffer."""
        return self.shape[0]

    def maximise(
        self, values: Float[Array, " S"] | None, score: Score
    ) -> tuple[Float[Array, " S"], Int[Array, " S"]]:
        """Each state's highest score and its action. None stands for values of 0.

        A kind may skip the forbidden pairs.
        """
        return row_max(score(0 if values is None else self.expect(values), lambda table: table))

    def highest(self, labels: Int[Array, " S"]) -> Int[Array, "S A"]:
        """The highest label, none negative, among each pair's possible successors. -1 if none."""

        def include(state: Array, so_far: Int[Array, "S A"]) -> Int[Array, "S A"]:
            reaches = self.expect(jax.nn.one_hot(state, len(labels), dtype=self.dtype)) > 0
            return jnp.where(reaches, jnp.maximum(so_far, labels[state]), so_far)

        return varying.fori_loop(0, len(labels), include, jnp.full(self.shape, -1, labels.dtype))

    def restrict(self, policy: Int[Array, " S"]) -> Transition:
        """The chain, with one action, that follows a deterministic policy."""
        return Followed(self, policy)

    def mix(self, policy: Float[Array, "S A"]) -> Transition:
        """The chain, with one action, that follows a stochastic policy."""
        return Followed(self, policy)

    def blend(self, actions: Int[Array, "S K"], weights: Float[Array, "S K"]) -> Transition:
        """The chain, with one action, that takes a few actions with some probabilities."""
        return blended.Blended.of(self, actions, weights)

    def at(self, values: Float[Array, " S"]) -> Transition:
        """The derivative of `expect` at some values, which for a linear kind is itself."""
        return self

    def rows_at_one_width(self) -> Table:
        size, actions = self.shape
        require_room(size * actions, size)
        return Table(reshaped(self.dense(), -1, size), every_successor(size))

    def dense(self) -> Float[Array, "S A S"]:
        return jnp.moveaxis(self.probabilities_of(lax.iota(np.int32, self.shape[0])), 0, 2)

    def probabilities_of(self, successors: Int[Array, " N"]) -> Float[Array, "N S A"]:
        """The probabilities of reaching some states."""

        def column(state: Int[Array, ""]) -> Float[Array, "S A"]:
            return self.expect(jax.nn.one_hot(state, self.shape[0], dtype=self.dtype))

        return map_blocks(column, successors, self.work)

    def entries(self) -> tuple[Float[Array, " N"], Int[Array, " N"], Int[Array, " N"]]:
        """Probabilities, their rows s * A + a and their successors. Zeros and repeats may occur."""
        probabilities = self.dense().ravel()
        return probabilities, *jnp.divmod(every_state(probabilities), self.shape[0])

    @property
    def num_chances(self) -> int:
        """How many uniform numbers the sampler takes."""
        return 1

    def sampler(self) -> Sampler:
        """A function that draws a successor, given that the episode goes on.

        It holds whatever tables are worth making once for many draws.
        """
        return Partial(_sample, self)

    def sample(
        self, chance: Chance, state: Int[Array, ""], action: Int[Array, ""]
    ) -> Int[Array, ""]:
        """One draw with no tables, from a uniform number in [0, 1)."""
        pair = jnp.zeros(self.shape, self.dtype).at[state, action].set(1)
        return draw(chance, transpose(self.expect, pair[:, 0])(pair))

    def row_sums(self) -> Float[Array, "S A"]:
        """Each row's total, or NaN where a row holds something other than probabilities.

        Totals that no action changes may come as [S, 1].
        """
        return self.expect(jnp.ones(self.shape[0], self.dtype))

    def flaw(self, state: int, action: int) -> str:
        """Say why a row's sum is NaN."""
        return "has a negative or NaN probability"

    def rescale(self, factors: Float[Array, "S A"]) -> Transition | None:
        """Multiply each row by a factor, of which 0 clears even NaN. None if that can't be done."""
        return None

    def cleared(self) -> Transition:
        """For a kind that can't rescale: the same rows where sound, and no NaN in the others."""
        return self

    def normalise(self, factors: Float[Array, "S A"]) -> Transition | None:
        """`rescale`, for the case that every row in use is to sum to 1."""
        return self.rescale(factors)

    # What a kind may declare, for solvers and files to use. None means that it has no such form.

    def as_array(self) -> Float[Array, "S A S"] | None:
        """The full array, if that is what is stored."""
        return None

    def as_bands(self) -> Mapping[int, Float[Array, "S A"]] | None:
        """P[s, a, (s + offset) mod S] for each of a few offsets."""
        return None

    def as_factors(self) -> list[tuple[Int[Array, "S A"], Array | None, int]] | None:
        """For each state axis, the post-decision index, its matrix and the size of the axis."""
        return None

    def expect_pair(self, values: Array, state: Int[Array, ""], action: Int[Array, ""]) -> Array:
        """One entry of `expect`."""
        return self.expect(values)[state, action]

    def as_stock(self) -> Any:
        """The tables of perishable stock."""
        return None

    def only_successors(self) -> Int[Array, "S A"] | None:
        """Each pair's successor, if no pair can have two."""
        return None

    def mean_successors(self) -> Float[Array, ""] | float | None:
        """The non-zeros in a typical row, of a kind whose `to_scipy` needs only NumPy."""
        return None

    def to_scipy(self, max_entries: float) -> csr_array | None:
        """The matrix (S * A, S), from arrays on the host. None if it would be too large."""
        return None

    def row_work(self) -> int | None:
        """The multiplications in one row, of a kind that can `select_rows`."""
        return None

    def select_rows(self, actions: Int[Array, " N"], states: Int[Array, " N"]) -> Transition:
        """The rows of some state-action pairs, each as a state with one action."""
        raise TypeError(f"{type(self).__name__} can't select rows")

    def block(self, states: Int[np.ndarray, "N M"], number: int) -> Transition:
        """The rows of one among N blocks of states, in the same shapes as the others'.

        The last state may repeat, for spare ones that nothing leads to.
        """
        raise TypeError(f"the states of a {type(self).__name__.lower()} model can't be split")

    @property
    def edges(self) -> tuple[int, int] | None:
        """Of a block that reads only so many states before its own and after them."""
        return None

    @property
    def is_split(self) -> bool:
        """Whether it lies on several devices, so that no one place may list it."""
        return False

    def for_many_sweeps(self) -> Transition:
        """The same transitions, in a form that takes longer to make and less time to read."""
        return self


@pytree
class Followed(Transition):
    """A policy's chain, for kinds that can do no better than to compute every action."""

    inner: Transition
    policy: Int[Array, " S"] | Float[Array, "S A"]

    @property
    def shape(self) -> tuple[int, int]:
        return self.inner.shape[0], 1

    @property
    def work(self) -> int:
        return self.inner.work

    def roundings(self) -> Real[Array, ""] | int:
        return self.inner.roundings() + (self.policy.ndim - 1) * self.inner.shape[1]

    def expect(self, values: Float[Array, " V"]) -> Float[Array, "S 1"]:
        return follow(self.inner.expect(values), self.policy)

    def at(self, values: Float[Array, " S"]) -> Transition:
        return self if self.inner.is_linear else self.inner.at(values).mix(self.policy)

    @property
    def is_linear(self) -> bool:  # type: ignore[override]
        return self.inner.is_linear

    def sample(
        self, chance: Chance, state: Int[Array, ""], action: Int[Array, ""]
    ) -> Int[Array, ""]:
        if self.policy.ndim == 2:
            return super().sample(chance, state, action)
        return self.inner.sample(chance, state, self.policy[state])

    def highest(self, labels: Int[Array, " S"]) -> Int[Array, "S 1"]:
        highest = self.inner.highest(labels)
        if self.policy.ndim == 1:
            return follow(highest, self.policy)
        return highest_possible(self.policy, highest)[:, None]


def _sample(transition: Transition, chances: Sequence[Chance], *pair: Array) -> Int[Array, ""]:
    return transition.sample(chances[0], *pair)


def float_dtype(tree: Any) -> np.dtype:
    """The widest float among some arrays that JAX's settings allow, or else its default."""
    arrays = (x for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))
    dtypes = (x.dtype for x in arrays if not getattr(x, "weak_type", False))
    return jnp.result_type(float, *map(jax.dtypes.canonicalize_dtype, dtypes))


def follow(
    table: Shaped[Array, "S A"], policy: Int[Array, " S"] | Float[Array, "S A"]
) -> Shaped[Array, "S 1"]:
    """Each state's entry, or mean entry, under a policy."""
    if policy.ndim == 1:
        return take_columns(table, policy[:, None])
    # An action that is never taken may hold -inf or NaN.
    unusable: Bool[Array, "S A"] = (policy == 0) & ~jnp.isfinite(table)
    return row_sum(policy * jnp.where(unusable, 0, table))[:, None]


def every_state(policy: Array) -> Int[Any, " S"]:
    return (
        np.arange(len(policy), dtype=np.int32)
        if on_host(policy)
        else lax.iota(np.int32, len(policy))
    )


def mix_rows(policy: Float[Array, "S A"], rows: Float[Array, "S A K"]) -> Float[Array, "S 1 K"]:
    return matmul(policy[:, None, :], rows)


def highest_possible(
    weights: Float[Array, "... K"], labels: Int[Array, "... K"]
) -> Int[Array, "..."]:
    """The highest label with a positive weight along the last axis, or -1."""
    return jnp.where(weights > 0, labels, -1).max(-1)


def probabilities_or_nan(probabilities: Float[Array, "..."]) -> Float[Array, "..."]:
    if on_host(probabilities) and probabilities.min(initial=0) >= 0:
        return probabilities
    return xp.where(probabilities >= 0, probabilities, jnp.nan)


def scaled(probabilities: Float[Array, "..."], factors: Float[Array, "..."]) -> Float[Array, "..."]:
    if not on_host(probabilities, factors):
        return jnp.where(factors == 0, 0, probabilities) * factors
    product: Any = shareable_zeros(probabilities.shape, probabilities.dtype)
    np.multiply(probabilities, factors, product, where=factors.all() or factors != 0)
    return product
