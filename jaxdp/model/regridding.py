"""Stages whose grids differ: each step is interpolated on the grids of the next stage.

States and actions are matched by their places on the grids, and a shorter grid repeats its last
point. The labels of each time go into the `Space`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxdp._internal.arrays import sum_by
from jaxdp._internal.backends import is_traced, xp
from jaxdp.model.axes import Grid, same_points
from jaxdp.model.mdp import MDP
from jaxdp.model.outcomes import layout_of
from jaxdp.model.space import Space

type Points = Mapping[tuple[str, str], Float[Any, "... _"]]  # by the kind and name of their axis


def points_of(mdp: MDP) -> Points:
    return {} if mdp.recipe is None else {key: x.points for key, x in mdp.recipe.real_axes.items()}


def leading_to(mdp: MDP, following: Points) -> MDP:
    """A stage whose next states lie on grids of the same sizes as its own."""
    grids = {key[1]: _with(axis, following[key]) for key, axis in _grids(mdp, following).items()}
    return mdp.recipe.on({}, grids).build() if grids else mdp


def with_points(mdp: MDP, tables: Points) -> MDP:
    """Label some axes by time, from their points [T, N]."""

    def labelled(space: Space, kind: str) -> Space:
        own = {name: table for (k, name), table in tables.items() if k == kind}
        known = {name: np.asarray(x) for name, x in own.items() if not is_traced(x)}
        traced = tuple(dict.fromkeys([*space.traced, *(x for x in own if x not in known)]))
        axes = {**space.axes, **{name: range(x.shape[1]) for name, x in own.items()}}
        traced = tuple(name for name in traced if name not in known)
        return dataclasses.replace(space, axes=axes, traced=traced, by_time=known)

    spaces: Any = {
        "states": labelled(mdp.states, "state"),
        "actions": labelled(mdp.actions, "action"),
    }
    return dataclasses.replace(mdp, **spaces)


def regridded(stages: Sequence[MDP]) -> Sequence[MDP]:
    """Stages from `from_function` that differ in their grids or layout, built again to match.

    A stage is used once, so streaming it costs nothing, and gives them all one layout.
    """
    recipes = [stage.recipe for stage in stages]
    if None in recipes or len(set(map(_outline, stages))) > 1:
        if any(stage is not stages[0] for stage in stages):
            require_one_grid(stages)
        return stages
    axes = {key: [recipe.real_axes[key] for recipe in recipes] for key in recipes[0].real_axes}
    moving = {key: x for key, x in axes.items() if not all(same_points(x[0], y) for y in x)}
    # Stages whose integer axes differ are laid out anew when they are aligned, from tables.
    alike = len({_integer_axes(stage) for stage in stages}) == 1
    if not moving and not (alike and len({layout_of(x.transition) for x in stages}) > 1):
        return stages
    tables = {key: _padded(each) for key, each in moving.items()}
    rebuilt = []
    for time, stage in enumerate(stages):
        later = min(time + 1, len(stages) - 1)
        grids = [key for key in moving if isinstance(axes[key][time], Grid)]
        own = {key: _with(axes[key][time], tables[key][time]) for key in grids}
        following = {
            key[1]: _with(axes[key][later], tables[key][later]) for key in _grids(stage, own)
        }
        recipe = stage.recipe.on(own, following)
        built = recipe._replace(tabulate=False if alike else recipe.tabulate).build()
        labelled: Any = with_points(stage, tables)
        labels = {"states": labelled.states, "actions": labelled.actions}
        rebuilt.append(dataclasses.replace(built, start=_moved_start(stage, built), **labels))
    return rebuilt


def require_one_grid(stages: Sequence[MDP]) -> None:
    """Refuse stages that can't be built again, unless their labels show that none needs it."""
    unsettled = [name for x in stages for name in (*x.states.traced, *x.actions.traced)]
    for name in {name for stage in stages for name in stage.states.grids}:
        first, *others = (stage.states.axes.get(name) for stage in stages)
        unsettled += [name for labels in others if not np.array_equal(first, labels)]  # type: ignore[arg-type]
    if unsettled:
        raise ValueError(
            f"the points of {unsettled[0]} are traced or differ between stages, so each stage must "
            "have the same grids and chains by name, and come straight from from_function, with no "
            "jit, replace or file between; or give all the same points, from NumPy"
        )


def _outline(stage: MDP) -> tuple:
    """What the stages must agree in: which axes are grids, and the sizes of the chains."""
    axes = stage.recipe.real_axes
    return tuple((key, None if isinstance(x, Grid) else len(x)) for key, x in axes.items())


def _integer_axes(stage: MDP) -> tuple:
    first = stage.recipe.stages[0]
    axes = *first.states.axes.items(), *first.actions.axes.items()
    return tuple((name, x if isinstance(x, range) else None) for name, x in axes)


def _grids(mdp: MDP, among: Mapping[tuple[str, str], Any]) -> dict[tuple[str, str], Grid]:
    axes = {key: mdp.recipe.real_axes[key] for key in among if key[0] == "state"}
    return {key: axis for key, axis in axes.items() if isinstance(axis, Grid)}


def _with(grid: Grid, points: Float[Any, " N"]) -> Grid:
    return jax.tree.map(lambda _: points, grid)


def _padded(axes: Sequence[Any]) -> Float[Any, "T N"]:
    size = max(map(len, axes))
    return xp.stack([xp.pad(axis.points, (0, size - len(axis)), "edge") for axis in axes])


def _moved_start(stage: MDP, built: MDP) -> Float[Any, " S"]:
    places = np.unravel_index(np.arange(stage.num_states), stage.state_shape)
    indices = np.ravel_multi_index(places, built.state_shape)
    return sum_by(stage.start_distribution(), indices, built.num_states)
