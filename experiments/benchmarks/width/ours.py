"""jaxdp's side of the wide table: its functions, and the interfaces that reach them."""

import functools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxdp

from .by_hand import LEVEL, THETA
from .models import Model
from .peers import EPISODES, HORIZON, STEPS, as_episodic, costs_of, first_actions, step_discounts

BATCH = 16

# Each takes a model, an array such as a policy, and a number: the discount, or None or a scale.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "solve": lambda mdp, _, x: jaxdp.solve(mdp, x).values,
    "evaluate": lambda mdp, policy, x: jaxdp.evaluate(mdp, policy, x).values,
    "solve_soft": lambda mdp, _, x: jaxdp.solve_soft(mdp, x, 0.1).values,
    "solve_finite": lambda mdp, _, x: jaxdp.solve_finite(mdp, HORIZON, x).values,
    "total reward": lambda mdp, _, x: jaxdp.solve(_scaled(mdp, x), 1.0).values,
    "solve_average": lambda mdp, _, x: jaxdp.solve_average(_scaled(mdp, x)).gain,
    "q_values": lambda mdp, policy, x: jaxdp.q_values(mdp, policy, x),
    "occupancy": lambda mdp, policy, x: jaxdp.occupancy(mdp, policy, x, 0),
    "stationary_distribution": lambda mdp, policy, x: jaxdp.stationary_distribution(
        _scaled(mdp, x), policy
    ),
    "evaluate_finite": lambda mdp, policy, x: jaxdp.evaluate_finite(mdp, policy, HORIZON, x).values,
    "evaluate_average": lambda mdp, policy, x: jaxdp.evaluate_average(_scaled(mdp, x), policy).gain,
    "distribution": lambda mdp, policy, x: jaxdp.distribution(
        mdp, policy, _start(mdp, x), horizon=HORIZON
    ),
    "discounts": lambda mdp, _, x: jaxdp.solve(mdp, x).values,
    "entropic": lambda mdp, _, x: jaxdp.solve(mdp, x, risk=jaxdp.risk.Entropic(THETA)).values,
    "cvar": lambda mdp, _, x: jaxdp.solve(mdp, x, risk=jaxdp.risk.CVaR(LEVEL)).values,
    "budget": lambda mdp, costs, x: (
        jaxdp.solve_constrained(mdp, x, costs[None], np.ones(1) / (1 - x)).value
    ),
    "simulate": lambda mdp, policy, x: (
        jaxdp.simulate(mdp, policy, x, episodes=EPISODES, max_steps=STEPS, seed=_seed(x)).returns
    ),
}
_UNDISCOUNTED = (
    "total reward",
    "solve_average",
    "stationary_distribution",
    "evaluate_average",
    "distribution",
)
_FLAGS = {
    "solve": [],
    "solve_soft": ["--temperature", "0.1"],
    "solve_finite": ["--horizon", str(HORIZON)],
    "total reward": ["--discount", "1"],
    "solve_average": ["--average"],
    "discounts": [],
    "entropic": ["--risk", f"entropic={THETA}"],
    "cvar": ["--risk", f"cvar={LEVEL}"],
}


def _seed(discount: Any) -> Any:
    """With one seed, a batch of discounts would share its episodes."""
    return (discount * np.float64(1e9)).astype(int)


def _start(mdp: jaxdp.MDP, share: Any) -> Any:
    """Even, or with this share spread evenly and the rest in state 0."""
    even = np.full(mdp.num_states, 1 / mdp.num_states)
    return even if share is None else share * even + (1 - share) * (np.arange(len(even)) == 0)


def _scaled(mdp: jaxdp.MDP, factor: Any) -> jaxdp.MDP:
    return mdp if factor is None else mdp.replace(rewards=factor * mdp.rewards)


def call_through(
    interface: str, name: str, model: Model, mdp: jaxdp.MDP, discount: float
) -> tuple[Callable[[], Any], int] | None:
    """A call, and how many answers it gives. None if the interface does not reach the function."""
    function, policy = _FUNCTIONS[name], first_actions(model.arrays)
    if name == "total reward":
        rewards, terminal = as_episodic(model.arrays)
        mdp = mdp.replace(rewards=rewards, terminal=terminal)
    if name == "discounts":
        mdp = mdp.replace(discounts=step_discounts(model.arrays))
    if name == "budget":
        policy = costs_of(model.arrays)
    if name == "q_values":
        policy = jax.device_put(policy.astype(float))  # which serves as the values
    one = None if name in _UNDISCOUNTED else discount
    many = np.linspace(discount - 1e-3 * (1 - discount), discount, BATCH)
    # The rewards do not move a stationary distribution, so a batch of them would be one answer.
    varies = name != "stationary_distribution"
    match interface:
        case "eager":
            return functools.partial(function, mdp, policy, one), 1
        case "jit":
            return functools.partial(jax.jit(function), mdp, jax.device_put(policy), one), 1
        case "vmap" if varies:
            batched = jax.jit(jax.vmap(function, (None, None, 0)))
            return functools.partial(batched, mdp, jax.device_put(policy), many), BATCH
        case "sweep" if varies:
            return lambda: jaxdp.sweep(lambda x: function(mdp, policy, x), x=many), BATCH
        case "grad" if varies and name != "simulate":
            slope = jax.jit(jax.grad(lambda *arguments: function(*arguments).sum(), 2))
            return functools.partial(slope, mdp, jax.device_put(policy), discount), 1
        case "command" if name in _FLAGS:
            flags = _FLAGS[name] + ["--discount", str(discount)] * (one is not None)
            return _command(mdp, flags), 1
    return None


def _command(mdp: jaxdp.MDP, flags: list[str]) -> Callable[[], Any]:
    folder = tempfile.TemporaryDirectory()
    jaxdp.save(Path(folder.name, "model.npz"), mdp)
    words = [sys.executable, "-m", "jaxdp.cli", "solve", "model.npz", *flags]
    return lambda: subprocess.check_output(words, cwd=folder.name)
