"""Estimate Rust's bus-engine model by maximum likelihood, differentiating through the solve.

    python experiments/bus_engines.py                   # on a simulated fleet
    python experiments/bus_engines.py --data buses.csv  # one row for each bus and month

The file needs the columns period, mileage_bin, increment (the bins added on the way into the row)
and decision (1 to replace). Rows of period 0 have no increment and are left out. Standard errors
come from the Hessian; the paper's come from the outer product of the scores, so they differ.
"""

import argparse
import csv
import re
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from matplotlib.figure import Figure

import jaxdp
from jaxdp import envs

BINS = 90
DISCOUNT = 0.9999
GUESS = 5.0, 5.0
SHORTEST_STEP, LONGEST_STEP = 1e-5, 5.0
LARGEST = {"period": np.inf, "mileage_bin": BINS - 1, "increment": BINS - 1, "decision": 1}


class Fleet(NamedTuple):
    """All that the likelihood needs to know of the data."""

    choices: Int[np.ndarray, "S 2"]  # months kept and replaced at each mileage
    increments: Int[np.ndarray, " J"]  # months that added 0, 1, ... bins

    @classmethod
    def count(cls, mileages: np.ndarray, increments: np.ndarray, decisions: np.ndarray) -> "Fleet":
        choices = np.bincount(2 * mileages + decisions, minlength=2 * BINS).reshape(BINS, 2)
        return cls(choices, np.bincount(increments))


class Estimate(NamedTuple):
    costs: Float[np.ndarray, "2"]
    standard_errors: Float[np.ndarray, "2"]
    log_likelihood: float  # of the choices and the increments
    replacement_chance: Float[np.ndarray, " S"]


def plan(costs: Float[Array, "2"], fleet: Fleet, values: Array | None = None) -> jaxdp.Result:
    mdp = envs.rust_bus(*costs, fleet.increments[:-1] / fleet.increments.sum(), BINS)
    return jaxdp.solve_soft(mdp, DISCOUNT, 1.0, initial_values=values)


@jax.jit
def fit(fleet: Fleet) -> Float[Array, "2"]:
    """Fisher scoring, with every solve inside it, as one compiled program. NaN if it fails."""
    optimiser = optax.chain(optax.clip_by_global_norm(LONGEST_STEP), optax.sgd(1.0))

    def log_policy(costs: Array, values: Array) -> tuple[Array, jaxdp.Result]:
        result = plan(costs, fleet, values)  # each solve starts from the one before
        return result.log_policy, result

    def step(carry: tuple) -> tuple:
        count, _, costs, values, state = carry
        scores, result = jax.jacfwd(log_policy, has_aux=True)(costs, values)
        expected = fleet.choices.sum(1, keepdims=True) * result.policy
        information = jnp.einsum("sa,sai,saj->ij", expected, scores, scores)
        grad = -jnp.einsum("sa,sai->i", fleet.choices, scores)
        updates, state = optimiser.update(jnp.linalg.solve(information, grad), state)
        return count + 1, jnp.abs(updates).max(), costs + updates, result.values, state

    guess = jnp.array(GUESS)
    _, moved, costs, *_ = jax.lax.while_loop(
        lambda carry: (carry[0] < 500) & (carry[1] > SHORTEST_STEP),
        step,
        (0, jnp.inf, guess, jnp.zeros(BINS), optimiser.init(guess)),
    )
    return jnp.where(moved <= SHORTEST_STEP, costs, jnp.nan)


def estimate(fleet: Fleet) -> Estimate:
    kept, replaced = map(np.flatnonzero, fleet.choices.T)
    if not len(kept) or not len(replaced):
        raise ValueError("the costs can't be estimated unless both decisions, 0 and 1, occur")
    if kept[-1] <= replaced[0] or replaced[-1] <= kept[0]:
        raise ValueError("the costs can't be estimated when mileage alone predicts every decision")
    costs = fit(fleet)
    if np.isnan(costs).any():
        raise ValueError("the search found no maximum of the likelihood for these data")
    hessian, (loss, policy) = _curvature(costs, fleet)
    seen = fleet.increments[fleet.increments > 0]
    log_likelihood = seen @ np.log(seen / seen.sum()) - float(loss)
    errors = np.sqrt(np.diag(np.linalg.inv(hessian)))
    return Estimate(np.asarray(costs), errors, log_likelihood, np.asarray(policy)[:, 1])


@jax.jit
def _curvature(costs: Float[Array, "2"], fleet: Fleet) -> tuple[Float[Array, "2 2"], tuple]:
    def loss(costs: Array) -> tuple:
        result = plan(costs, fleet)
        total = -jnp.sum(fleet.choices * result.log_policy)
        return total, (total, result.policy)

    return jax.hessian(loss, has_aux=True)(costs)


def simulate_fleet(seed: int, buses: int = 200, months: int = 120) -> Fleet:
    """Buses that start new, and are run by a manager with the model's default costs."""
    mdp = envs.rust_bus()
    policy = jaxdp.solve_soft(mdp, DISCOUNT, 1.0).policy
    played = jaxdp.simulate(mdp, policy, episodes=buses, max_steps=months + 1, seed=seed)
    mileages, decisions = np.asarray(played.states)[:, :-1], np.asarray(played.actions)
    increments = mileages[:, 1:] - (mileages * (1 - decisions))[:, :-1]
    return Fleet.count(mileages[:, 1:].ravel(), increments.ravel(), decisions[:, 1:].ravel())


def read_fleet(path: Path) -> Fleet:
    """Read a CSV file whose header is its first line that names the columns."""
    lines = path.read_text("utf-8-sig", errors="replace").split("\n")
    start, separator, header = _find_header(lines)
    reader = csv.reader(lines[start + 1 :], delimiter=separator, skipinitialspace=True)
    months = []
    for cells in reader:
        if not "".join(cells).strip():
            continue
        line = start + 1 + reader.line_num
        if "".join(cells[len(header) :]).strip():
            raise ValueError(f"line {line} has more cells than the header")
        row = dict(zip(header, cells, strict=False))
        if _whole(row, "period", line):
            months.append([_whole(row, name, line) for name in list(LARGEST)[1:]])
    if not months:
        raise ValueError("there are no rows after period 0")
    return Fleet.count(*np.array(months).T)


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    def names(line: str, separator: str) -> list[str]:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        return [re.sub(r"[\s_-]+", "_", cell.strip().lower()) for cell in cells]

    tries = [(i, mark, names(line, mark)) for i, line in enumerate(lines[:50]) for mark in ",;\t| "]
    start, separator, header = max(tries, key=lambda found: len(LARGEST.keys() & found[2]))
    if not LARGEST.keys() & header:
        raise ValueError(f"found no header with {', '.join(LARGEST)}; save it as CSV in UTF-8")
    for name in LARGEST:
        if header.count(name) != 1:
            raise ValueError(f"the header on line {start + 1} needs one column named {name}")
    return start, separator, header


def _whole(row: dict[str, str], name: str, line: int) -> int:
    text = row.get(name, "").strip()
    # Three zeros after a point or comma could be thousands.
    number = re.fullmatch(r"\+?([0-9]{1,9})([.,]0{1,2})?", text)
    if not number or int(number[1]) > LARGEST[name]:
        limit = f" to {LARGEST[name]}" if name != "period" else ""
        raise ValueError(f"line {line}: {name} must be a whole number from 0{limit}, not {text!r}")
    return int(number[1])


def draw(fleet: Fleet, result: Estimate) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    miles = 5 * np.arange(BINS)
    pooled = fleet.choices.reshape(-1, 5, 2).sum(1)
    seen = pooled.sum(1) > 0
    months = pooled.sum(1)[seen]
    shares = pooled[seen, 1] / months
    spread = np.sqrt(shares * (1 - shares) / months)
    axes.errorbar(miles[2::5][seen], shares, spread, fmt="o", label="data ± one standard error")
    axes.plot(miles, result.replacement_chance, label="estimated model")
    axes.set(xlabel="thousands of miles on the engine", ylabel="monthly chance of replacement")
    axes.set_title("RC = {:.3f}, θ₁₁ = {:.3f}".format(*result.costs))
    axes.legend(loc="upper left")
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, help="a CSV file; by default, simulated buses")
    parser.add_argument("--seed", type=int, default=0, help="of the simulation")
    parser.add_argument("--picture", type=Path, default=Path("out/bus_engines.png"))
    options = parser.parse_args(arguments)
    try:
        fleet = read_fleet(options.data) if options.data else simulate_fleet(options.seed)
        result = estimate(fleet)
        print(f"{fleet.choices.sum():,} months, {fleet.choices[:, 1].sum():,} replacements")
        names = "RC", "theta11"
        for name, cost, error in zip(names, result.costs, result.standard_errors, strict=True):
            print(f"{name:<14} {cost:10.4f}  (standard error {error:.4f})")
        print(f"log-likelihood {result.log_likelihood:10.3f}")
        options.picture.parent.mkdir(parents=True, exist_ok=True)
        draw(fleet, result).savefig(options.picture)
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"error: {error}")
    print(f"wrote {options.picture}")


if __name__ == "__main__":
    main()
