"""Play a copy of someone's own environment, to see whether its table `P` describes it."""

import contextlib
import copy
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
lazy from scipy import special

from jaxdp.model import MDP

_STEPS = 5000
# A count that P makes less likely than this refutes it.
_UNLIKELY = 1e-12


def disagreement(
    core: Any, table: Mapping[Any, Any], states: dict[Any, int], mdp: MDP
) -> str | None:
    """Tell of a step that P rules out, or of one that comes too often or too seldom."""
    seen: dict[tuple[Any, Any], Counter] = defaultdict(Counter)
    # It may not be fit to copy or play, or may observe something other than the table's keys.
    with contextlib.suppress(Exception):
        env = copy.deepcopy(core, {id(core.P): core.P})
        vars(env)["render_mode"] = None
        state, _ = env.reset(seed=0)
        if mdp.start is not None and not np.asarray(mdp.start)[states[state]]:
            return f"reset() gave state {state!r}, which its start distribution rules out"
        for pair, outcome in _random_steps(env, table, state):
            if not (entries := _matching(table[pair[0]][pair[1]], *outcome)):
                return f"{_describe_step(pair, outcome)}, which P does not list"
            seen[pair][entries] += 1
    for pair, counts in seen.items():
        listed, trials = list(table[pair[0]][pair[1]]), counts.total()
        for entries, count in counts.items():
            chance = min(1.0, sum(float(listed[entry][0]) for entry in entries))
            tails = special.bdtr(count, trials, chance), special.bdtrc(count - 1, trials, chance)
            if min(tails) < _UNLIKELY:
                told = _describe_step(pair, listed[entries[0]][1:])
                return f"{told} {count} times in {trials}, but P gives it probability {chance:.3g}"
    return None


def _random_steps(env: Any, table: Mapping[Any, Any], state: Any) -> Iterator[tuple[Any, Any]]:
    random = np.random.default_rng(0)
    for _ in range(_STEPS):
        allowed = [action for action, entries in table[state].items() if entries]
        action = allowed[random.integers(len(allowed))]
        successor, reward, terminated, truncated, _ = env.step(action)
        yield (state, action), (successor, reward, terminated)
        state = env.reset()[0] if terminated or truncated else successor


def _matching(entries: Any, successor: Any, reward: float, terminated: bool) -> tuple[int, ...]:
    return tuple(
        place
        for place, (probability, listed, paid, ends) in enumerate(entries)
        if probability > 0 and ends == terminated and (ends or listed == successor)
        if math.isclose(paid, reward, rel_tol=1e-6)
    )


def _describe_step(pair: tuple[Any, Any], outcome: Any) -> str:
    (state, action), (successor, reward, terminated) = pair, outcome
    return (
        f"action {action!r} in state {state!r} gave state {successor!r}, reward {reward!r} and "
        f"terminated={terminated}"
    )
