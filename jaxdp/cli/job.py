"""A model, its settings and a criterion: what every subcommand is asked to solve."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
lazy import xarray as xr

import jaxdp
from jaxdp import MDP, Result
from jaxdp.cli.aims import Aims
from jaxdp.cli.catalog import CRITERIA, Model
from jaxdp.display.text import printable
from jaxdp.solvers import settings as checks

_MOST_STAGE_ENTRIES = 10**7


@dataclass(frozen=True)
class Job:
    """Settings are those of the model and of the criterion. In a sweep, a list is an axis."""

    model: Model
    settings: dict[str, Any]
    verify: bool
    aims: Aims

    @classmethod
    def of(
        cls, model: Model, settings: dict[str, Any], average: bool, verify: bool, aims: Aims
    ) -> Job:
        """Check the criterion and fill in its discount. Average reward has none."""
        given = [name for name in ("discount", "horizon", "temperature") if name in settings]
        if average and given:
            raise ValueError(f"--average does not combine with --{given[0]}")
        if "horizon" in settings and "tolerance" in settings:
            raise ValueError("--horizon takes a fixed number of steps, so it has no --tolerance")
        if not average and "discount" not in settings:
            if "horizon" in settings:
                settings = settings | {"discount": 1.0}
            elif model.discount is not None:
                settings = settings | {"discount": model.discount}
            elif model.file:
                raise ValueError(
                    "say what to maximise: --discount X (1 for total reward), --horizon N or "
                    "--average"
                )
            elif given:
                raise ValueError(f"--temperature needs --discount or --horizon for {model.name}")
        others = [*(["average"] * ("discount" not in settings)), *given, "risk" * bool(aims.risk)]
        if aims.budgets and (clash := [x for x in others if x and x != "discount"]):
            raise ValueError(f"--budget does not combine with --{clash[0]}")
        if aims.risk and "average" in others:
            raise ValueError("--risk does not combine with average reward; give a --discount")
        checks.discount(settings.get("discount", 0.0))
        checks.count("horizon", settings.get("horizon"))
        for name in "temperature", "tolerance":
            checks.positive(name, settings.get(name))
        return cls(model, settings, verify, aims)

    @property
    def axes(self) -> dict[str, list[Any]]:
        return {name: value for name, value in self.settings.items() if isinstance(value, list)}

    def at(self, point: dict[str, Any]) -> Job:
        return dataclasses.replace(self, settings=self.settings | point)

    def build(self) -> MDP:
        return self.model.build(self._of_model(self.settings))

    def _of_model(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if name in self.model.parameters}

    def solve_within_budgets(self, mdp: MDP, throw: bool = True) -> tuple[Result, Any]:
        """The best policy's values in every state, and what `solve_constrained` found."""
        found = self.aims.solve_constrained(mdp, self.settings, throw)
        policy = jnp.where(found.converged, found.policy, mdp.mask / mdp.mask.sum(1, keepdims=True))
        result = jaxdp.evaluate(mdp, policy, self.settings["discount"], throw=throw)
        status = jnp.where(found.converged, result.status, found.status)
        return dataclasses.replace(result, status=status), found

    def solve(self, mdp: MDP, in_sweep: bool = False, start: Any = None) -> Result:
        throw, risk = not in_sweep, self.aims.measure(self.settings)
        if self.aims.budgets:
            return self.solve_within_budgets(mdp, throw)[0]
        discount, horizon, temperature, tolerance = map(self.settings.get, CRITERIA)
        options: Any = {"tolerance": tolerance, "initial_values": start, "throw": throw}
        options["progress"] = not in_sweep
        if discount is None:
            return jaxdp.solve_average(mdp, verify=self.verify, **options)
        if horizon is not None:
            # The later stages are what shows ties in the first, so keep them where that is cheap.
            stages = (
                not in_sweep and horizon * mdp.num_states * mdp.num_actions <= _MOST_STAGE_ENTRIES
            )
            options = {"temperature": temperature, "stages": stages, "throw": throw, "risk": risk}
            return jaxdp.solve_finite(mdp, horizon, discount, verify=self.verify, **options)
        if temperature is not None:
            return jaxdp.solve_soft(mdp, discount, temperature, risk=risk, **options)
        return jaxdp.solve(mdp, discount, risk=risk, verify=self.verify, **options)

    def sweep(self, store: Path | None = None) -> xr.Dataset:
        axes: dict[str, Any] = self.axes
        kept: Any = {"store": store} if store else {}
        reaches_one = 1 in axes.get("discount", ()) and "horizon" not in self.settings
        special = reaches_one or self.verify or self.aims != Aims()
        if self.settings.keys() & CRITERIA == {"discount"} and not special:
            # Given models, `sweep` shares work among discounts.
            axes["discount"] = self.settings["discount"]
            return jaxdp.sweep(lambda **point: self.at(point).build(), **axes, **kept)

        def solve_at(discount: Any = None, **point: Any) -> Result:
            if discount is not None:
                # Total reward needs a plain 1. A traced value fails here, and is looped over.
                point["discount"] = float(discount) if reaches_one else discount
            job = self.at(point)
            return job.solve(job.build(), in_sweep=True)

        return jaxdp.sweep(solve_at, **axes, **kept)

    def terminal_states(self) -> xr.DataArray:
        """Which states are terminal, at each setting of the model's own parameters."""

        def flags_at(**point: Any) -> Result:
            # As the values of a result, they align by label just as the solutions do.
            mdp = self.at(point).build()
            policy: Any = np.zeros(mdp.num_states, np.int32)
            flags = 1.0 * (policy if mdp.terminal is None else mdp.terminal)
            rest: Any = dict.fromkeys(("status", "iterations"), np.int32(0))
            rest |= dict.fromkeys(("error_bound", "discount"), np.float32(0))
            return Result(flags, policy, **rest, states=mdp.states, actions=mdp.actions)

        axes: Any = self._of_model(self.axes)
        return jaxdp.sweep(flags_at, **axes)["values"] == 1

    def criterion(self) -> str:
        """The criterion in words."""
        if "discount" not in self.settings:
            return "average reward"
        aims = [name for name in self.settings if "-" in name]
        words = [
            f"{name.replace('-', ' ', 1)} {'swept' if name in self.axes else self.settings[name]}"
            for name in ("horizon", "discount", "temperature", *aims)
            if name in self.settings
        ]
        words += [f"risk {self.aims.risk}"] * bool(self.aims.risk and not aims)
        return printable(", ".join(x.removesuffix(".0") for x in words))
