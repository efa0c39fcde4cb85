"""What steps really pay, as pytrees that map (state, action, successor) to rewards and weights."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from jaxdp._internal.arrays import pytree, static
from jaxdp._internal.backends import fetch, to_device, xp
from jaxdp._internal.functions import Traced
from jaxdp._internal.origins import is_library_code
from jaxdp.model.inputs import owned
from jaxdp.transitions.program import Program

type Outcomes = Callable[..., tuple[Float[Array, "..."], Float[Array, "..."]]]


def from_function(function: Outcomes, arrays: tuple, shape: tuple[int, ...]) -> Partial:
    """For a model of shape [*batch, S, A]. A user's function is traced now, with its globals."""
    arrays = to_device(owned(arrays))
    if is_library_code(function):
        return Partial(function, *arrays)
    *batch, states, actions = shape
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[len(batch) :], x.dtype), arrays)
    unknown = [None] * len(jax.tree.leaves(like))
    intervals = [*unknown, (0, states - 1), (0, actions - 1), (-1, states - 1)]
    inputs = *like, *np.zeros(3, jnp.result_type(int))
    traced = Traced(function, *inputs, intervals=intervals).require_repeatable("`outcomes`")

    def checked(*inputs: Any) -> tuple[Array, Array]:
        rewards, weights = traced.marked(*inputs)
        faulty = (rewards.faults > 0) | weights.faults.any()
        return jnp.where(faulty, np.nan, rewards.value), weights.value

    program = Program.trace(checked if traced.risks else traced, *inputs)
    if batch:
        program = jax.tree.map(lambda x: jnp.broadcast_to(x, (*batch, *x.shape)), program)
    return Partial(Program.__call__, program, *arrays)


def mean(rewards: Float[Array, "S A"], *step: Int[Array, ""]) -> tuple[Array, Array]:
    return rewards[step[:2]], jnp.ones(())


def layout_of(tree: Any) -> tuple:
    """What must be the same for pytrees to stack."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((np.shape(x), jax.typeof(x).dtype) for x in leaves)


@pytree
class OneOf:
    """Outcomes with one of several layouts, whose arrays are packed so that all of them stack."""

    choice: Int[Array, ""]
    packed: tuple[Array, ...]  # a vector for each dtype
    dtypes: tuple[Any, ...] = static()
    layouts: tuple[tuple, ...] = static()

    def __call__(self, *step: Int[Array, ""]) -> tuple[Float[Array, " K"], Float[Array, " K"]]:
        members = list(map(self._unpack, self.layouts))
        width = max(
            x.size for member in members for x in jax.eval_shape(lambda f: f(*step), member)
        )

        def branch(member: Outcomes) -> Callable[[], tuple[Array, ...]]:
            def padded(x: Array) -> Array:
                return jnp.pad(jnp.ravel(x).astype(float), (0, width - jnp.size(x)))

            return lambda: tuple(map(padded, member(*step)))

        return lax.switch(self.choice, list(map(branch, members)))

    def _unpack(self, layout: tuple) -> Outcomes:
        rest, leaves = dict(zip(self.dtypes, self.packed, strict=True)), []
        for shape, dtype in layout[1]:
            size = np.prod(shape, dtype=int)
            leaves.append(jnp.reshape(rest[dtype][:size], shape))
            rest[dtype] = rest[dtype][size:]
        return jax.tree.unflatten(layout[0], leaves)


def stackable(members: Sequence[Outcomes]) -> list[OneOf]:
    own = list(map(layout_of, members))
    layouts = tuple(dict.fromkeys(own))
    dtypes = tuple(dict.fromkeys(dtype for _, leaves in layouts for _, dtype in leaves))

    def pack(dtype: Any) -> list[Array]:
        read = jnp.asarray if jnp.issubdtype(dtype, jax.dtypes.extended) else fetch
        parts = [
            [xp.ravel(read(x)) for x in jax.tree.leaves(member) if jax.typeof(x).dtype == dtype]
            for member in members
        ]
        longest = xp.concatenate(max(filter(None, parts), key=lambda part: sum(map(len, part))))
        return [xp.concatenate([*part, longest[sum(map(len, part)) :]]) for part in parts]

    columns = list(map(pack, dtypes))
    return [
        to_device(
            OneOf(xp.asarray(layouts.index(layout)), tuple(x[i] for x in columns), dtypes, layouts)
        )
        for i, layout in enumerate(own)
    ]
