"""A picture of how the policy, or any number, changes across a sweep."""

from typing import Any

import numpy as np
lazy import xarray as xr
lazy from matplotlib.axes import Axes

from jaxdp.display import content
from jaxdp.display.canvas import axes_or_new, draw_actions, draw_map, label_axis, set_title
from jaxdp.display.content import action_axes, likeliest_actions
from jaxdp.display.sweep_numbers import draw_numbers, in_order
from jaxdp.display.text import printable
from jaxdp.model import MDP
from jaxdp.model.mdp import terminal_of

_MOST_TILES = 8


def plot_sweep(
    dataset: xr.Dataset | xr.DataArray,
    x: str | None = None,
    y: str | None = None,
    ax: Axes | None = None,
    *,
    mdp: MDP | None = None,
) -> Axes:
    """The policy in a dataset from `sweep`, or any one of its numbers, against one or two axes.

    Args:
        dataset: the whole dataset, for its policy, or one variable, such as `dataset["values"]`.
            Pick a state or a setting with `sel`. Failed points are left blank. A `gain` loses the
            axes along which it is level.
        x: the axis that runs across, by default the first.
        y: the axis that runs up, by default the next. Other axes are held at their middle
            setting, and a policy's leading state axes at their first.
        mdp: one of the swept models, to blank the policy's terminal states and draw its grid the
            right way up.

    Examples:
        >>> table = jaxdp.sweep(envs.forest_management, discount=[0.5, 0.9], fire=[0.1, 0.5])
        >>> display.plot_sweep(table["values"].sel(age=0), "fire").get_xlabel()
        'fire'
    """
    if not isinstance(dataset, xr.Dataset | xr.DataArray):
        raise TypeError(f"plot_sweep draws what sweep returns, not a {type(dataset).__name__}")
    if isinstance(dataset, xr.Dataset):
        if "policy" in dataset and "status" in dataset and "action" in dataset.dims:
            return _plot_policies(dataset, x, y, ax, mdp)
        names = [name for name in dataset if name != "status"]
        if len(names) != 1:
            listed = ", ".join(map(printable, names)) or "none, since every point failed"
            raise ValueError(f"pick one variable to draw, as dataset[name]; there are {listed}")
        dataset = dataset[names[0]]
    if dataset.name == "policy" and dataset.dtype.kind == "i":
        raise ValueError("a policy needs the names of its actions, so pass the whole dataset")
    if dataset.name == "gain":
        dataset = _without_level_axes(dataset, {x, y, *dataset.dims[:1]})
    x, y, held = _choose_axes(dataset, list(map(str, dataset.dims)), x, y)
    name, shown = str(dataset.name or "value"), dataset.isel(held)
    ax = axes_or_new(ax)
    draw_numbers(ax, shown, name, x, y)
    blanks = int(shown.isnull().sum())
    note = f" ({blanks:,} of {shown.size:,} points failed or missing)" * bool(blanks)
    set_title(ax, name + note, _settings(shown))
    return ax


def _without_level_axes(gain: xr.DataArray, kept: set[Any]) -> xr.DataArray:
    """Most models have one gain, which needs no axis for the states."""
    for dim in [str(dim) for dim in gain.dims if dim not in kept]:
        if not (gain.max(dim) - gain.min(dim) > 1e-6 * abs(gain).max()).any():
            gain = gain.max(dim)
    return gain


def _choose_axes(
    array: xr.DataArray, axes: list[str], x: str | None, y: str | None, wants_y: bool = True
) -> tuple[str, str | None, dict[str, int]]:
    """Fill in x and y, and say where the other axes are held."""
    if not axes:
        raise ValueError("plot_sweep needs a sweep with at least one axis")
    if x is None:
        varied = sorted(axes, key=lambda name: array.sizes[name] == 1)
        x, *others = (name for name in varied if name != y or len(axes) == 1)
        if y is None and wants_y and others and array.sizes[others[0]] > 1:
            y = others[0]
    if x == y or not {x, y} <= {*axes, None}:
        raise ValueError(f"x and y must be different axes among {', '.join(map(printable, axes))}")
    return x, y, {name: array.sizes[name] // 2 for name in axes if name not in (x, y)}


def _settings(array: xr.DataArray) -> dict[Any, Any]:
    return {name: label.item() for name, label in array.coords.items() if not label.ndim}


def _plot_policies(
    dataset: xr.Dataset, x: str | None, y: str | None, ax: Axes | None, mdp: MDP | None
) -> Axes:
    parameters = list(map(str, dataset["status"].dims))
    policy = likeliest_actions(dataset)
    states = [str(dim) for dim in policy.dims if dim not in parameters]
    # A finite horizon shows its first stage, as it does everywhere else.
    first = {"time": 0} if states[:1] == ["time"] and _has_stages(dataset) else {}
    states = states[len(first) :]
    x, y, held = _choose_axes(policy, parameters, x, y, wants_y=len(states) != 1)
    if y is not None and len(states) == 1:
        raise ValueError("states with one axis run up the picture, so give x alone, or sel a state")
    if mdp is not None and policy.shape[policy.ndim - len(states) :] == mdp.state_shape:
        terminal = terminal_of(mdp).reshape(mdp.state_shape)
        policy = policy.copy(data=np.where(terminal, -1, policy))

    held |= first | dict.fromkeys(states[:-2], 0)
    policy, key = in_order(policy.isel(held), x, y), _key(dataset)
    ax, up = axes_or_new(ax), states[0] if states else y
    title = "likeliest action" if "action" in dataset["policy"].dims else "policy"
    if len(states) > 1:
        is_grid = mdp is not None and bool(content.directions(mdp))
        _draw_tiles(ax, policy, x, y, key, is_grid)
        title += f" by {states[-2]} ({'down' if is_grid else 'up'}) and {states[-1]} (across)"
    else:
        style: Any = {"origin": "lower", "aspect": "auto"}
        if dataset["policy"].sizes.get("action") == 2:
            title = f"probability of {key[1][1]}"
            chances = in_order(dataset["policy"].isel(held | {"action": 1}), x, y)
            draw_map(ax, np.atleast_2d(chances.transpose(..., x)), "probability", **style)
        else:
            draw_actions(ax, np.atleast_2d(policy.transpose(..., x)), *key, **style)
        label_axis(ax.xaxis, x, policy[x].to_numpy())
        ax.set_yticks([])
        if up is not None:
            label_axis(ax.yaxis, up, policy[up].to_numpy())
    if (dataset["status"].isel(held, missing_dims="ignore") != 0).any():
        title += " (blank where failed)"
    set_title(ax, title, _settings(policy))
    return ax


def _has_stages(dataset: xr.Dataset) -> bool:
    """Tell a finite horizon from a state axis named time: it has no action at the end."""
    return bool((likeliest_actions(dataset.isel(time=-1)) < 0).all())


def _key(dataset: xr.Dataset) -> tuple[str, list[Any]]:
    axes = action_axes(dataset)
    rows = zip(*axes.values(), strict=True)
    return ", ".join(axes), [row if len(row) > 1 else row[0] for row in rows]


def _draw_tiles(
    ax: Axes,
    policy: xr.DataArray,
    x: str,
    y: str | None,
    key: tuple[str, list[Any]],
    is_grid: bool,
) -> None:
    swept = [x] if y is None else [y, x]
    policy = policy.isel({name: content.spread(policy.sizes[name], _MOST_TILES) for name in swept})
    tiles = policy.transpose(*swept, ...).to_numpy()
    tiles = tiles.reshape(-1, *tiles.shape[-3:])[:, :, :: -1 if is_grid else 1]
    gaps = [1 + side // 20 for side in tiles.shape[2:]]
    tiles = np.pad(tiles, [(0, 0), (0, 0), *((gap, 0) for gap in gaps)], constant_values=-1)
    rows, columns, height, width = tiles.shape
    mosaic = tiles.swapaxes(1, 2).reshape(rows * height, columns * width)[gaps[0] :, gaps[1] :]
    square = 1 if is_grid else width / height
    draw_actions(ax, mosaic, *key, origin="lower", aspect=square)
    ax.set_frame_on(False)
    ax.set_yticks([])
    for axis, name, size, gap in (ax.xaxis, x, width, gaps[1]), (ax.yaxis, y, height, gaps[0]):
        if name is not None:
            centres = np.arange(policy.sizes[name]) * size + (size - gap - 1) / 2
            label_axis(axis, name, policy[name].to_numpy(), centres)
