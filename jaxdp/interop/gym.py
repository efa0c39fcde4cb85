"""Gymnasium environments as models, and models as environments."""

import importlib.util
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np
lazy import gymnasium

from jaxdp.interop import toy_text
from jaxdp.interop.gym_trial import disagreement
from jaxdp.interop.steps import from_steps, resolve_endings
from jaxdp.model import MDP, inputs
lazy from jaxdp.interop.environment import Environment

# Their `step` and `reset` leave the observations, actions and rewards of an episode alone.
_HARMLESS_WRAPPERS = {
    "Autoreset",
    "HumanRendering",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RenderCollection",
    "TimeLimit",
    "Wrapper",
}


def from_gymnasium(env: Any) -> MDP:
    """The model of an environment whose `P[s][a]` lists (probability, s', reward, terminated).

    A terminated step pays its reward and nothing follows; the state that it enters keeps its own
    row and value. A time limit is no part of the model: for one, use `solve_finite`. Wrappers and
    settings that make the environment differ from its table are refused.

    Examples:
        >>> import gymnasium
        >>> lake = jaxdp.from_gymnasium(gymnasium.make("FrozenLake-v1"))
        >>> lake.state_shape, lake.actions.label(0)
        ((4, 4), 'left')
    """
    core = getattr(env, "unwrapped", env)
    if not isinstance(getattr(core, "P", None), Mapping | list | tuple):
        raise TypeError(
            f"{type(core).__name__} has no transition table `P`; from_gymnasium takes an "
            "environment such as gymnasium.make('FrozenLake-v1'), and MDP.from_function builds a "
            "model from rules"
        )
    _refuse_wrappers(env, core)
    if getattr(core, "fickle_passenger", False) and getattr(core, "fickle_probability", 1) > 0:
        raise ValueError(
            "fickle_passenger is not described by the transition table: the destination changes "
            "inside step(); make the environment with fickle_passenger=False"
        )
    table = {state: _as_mapping(moves) for state, moves in _as_mapping(core.P).items()}
    states = _numbered(table, getattr(core, "observation_space", None))
    actions = _numbered(
        (action for moves in table.values() for action in moves),
        getattr(core, "action_space", None),
    )
    steps = list(_steps(table, states, actions))
    if not steps:
        raise ValueError("the transition table `P` is empty")
    labels = _labels(states), _labels(actions)
    known = toy_text.spaces_of(core)
    fits = known is not None and [x.size for x in known] == [len(states), len(actions)]
    mdp = _model(
        steps,
        (len(states), len(actions)),
        start=getattr(core, "initial_state_distrib", getattr(core, "isd", None)),
        **dict(zip(("states", "actions"), known if known and fits else labels, strict=True)),
    )
    trusted = all(_is_gymnasiums(getattr(core, name, None)) for name in ("step", "reset"))
    if not trusted and (stray := disagreement(core, table, states, mdp)):
        raise ValueError(f"the environment is not described by its transition table: {stray}")
    return mdp


def to_gymnasium(mdp: MDP) -> gymnasium.Env:
    """An environment that plays a model, with indices of states and actions as its spaces.

    `info["action_mask"]` marks the allowed actions. A forbidden one is played as the state's first
    allowed action, so no agent can beat the model's optimum; `info["action"]` is the one played.
    `reset(options={"state": s})` starts from a chosen state. There is no time limit.

    Examples:
        >>> env = jaxdp.to_gymnasium(envs.forest_management())
        >>> state, info = env.reset(seed=0, options={"state": 2})
        >>> state, reward, terminated, truncated, info = env.step(1)  # cut
        >>> print(state, reward)
        0 2.0
    """
    if importlib.util.find_spec("gymnasium") is None:
        raise ModuleNotFoundError(
            "to_gymnasium needs Gymnasium: pip install gymnasium, or install jaxdp-planner with "
            "its `gymnasium` extra",
            name="gymnasium",
        )
    return Environment(mdp)


def _is_gymnasiums(method: Any) -> bool:
    return (getattr(method, "__module__", None) or "").partition(".")[0] in ("gym", "gymnasium")


def _refuse_wrappers(env: Any, core: Any) -> None:
    while env is not core and hasattr(env, "env"):
        for method in env.step, env.reset:
            owner = getattr(method, "__qualname__", "").partition(".")[0]
            if not (_is_gymnasiums(method) and owner in _HARMLESS_WRAPPERS):
                raise ValueError(
                    f"the wrapper {type(env).__name__} may change rewards, actions or "
                    "observations, which the transition table would not show; pass env.unwrapped "
                    "for the model without it"
                )
        env = env.env


def _as_mapping(table: Any) -> Mapping[Any, Any]:
    return table if isinstance(table, Mapping) else dict(enumerate(table))


def _numbered(keys: Iterable[Any], space: Any) -> dict[Any, int]:
    """An index for each key of the table. Integers keep the places that a Discrete gives them."""
    ordered: Any = list(dict.fromkeys(keys))
    if all(isinstance(key, Integral) for key in ordered):
        start, size = getattr(space, "start", 0), getattr(space, "n", 0)
        discrete = isinstance(start, Integral) and isinstance(size, Integral)
        ordered = sorted({*map(int, ordered), *(range(start, start + size) if discrete else ())})
    return {key: index for index, key in enumerate(ordered)}


def _labels(numbered: dict[Any, int]) -> Any:
    keys = list(numbered)
    if not all(isinstance(key, int) for key in keys):
        return list(map(str, keys))
    return range(keys[0], keys[-1] + 1) if keys[-1] - keys[0] < len(keys) else keys


def _steps(
    table: Mapping[Any, Mapping[Any, Any]], states: dict[Any, int], actions: dict[Any, int]
) -> Iterator[tuple[int, int, Any, float, bool]]:
    for state, moves in table.items():
        for action, entries in moves.items():
            row = states[state] * len(actions) + actions[action]
            try:
                for probability, successor, reward, terminated in entries:
                    # Some tables give a step that ends the episode no real successor.
                    index = states.get(successor, -1) if terminated else states[successor]
                    yield row, index, probability, float(reward), bool(terminated)
            except KeyError as error:
                raise ValueError(
                    f"P[{state!r}][{action!r}] leads to {error}, which is not a state"
                ) from None
            except TypeError, ValueError:
                raise ValueError(
                    f"P[{state!r}][{action!r}] must list tuples of (probability, next state, "
                    "reward, terminated)"
                ) from None


def _model(steps: list[Any], shape: tuple[int, int], **options: Any) -> MDP:
    rows, successors, probabilities, rewards, ends = map(np.array, zip(*steps, strict=True))
    probabilities = inputs.floats("the probabilities in P", probabilities)
    states = rows // shape[1]

    def among(indices: np.ndarray, size: int = shape[0]) -> np.ndarray:
        return np.bincount(indices, minlength=size) > 0

    forgotten = ~among(states) & among(successors[~ends])
    terminal, successors = resolve_endings(shape[0], states, successors, rewards, ends)
    terminal &= ~forgotten
    return from_steps(
        shape,
        *(rows, successors, probabilities, rewards),
        mask=among(rows, shape[0] * shape[1]).reshape(shape),
        terminal=terminal if terminal.any() else None,
        **options,
    )
