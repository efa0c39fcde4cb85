"""The peers' side of the wide table. Each setting runs in a fork, which can be cut off."""

import functools
import multiprocessing
import pickle
import subprocess
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from .. import arrays, sides
from ..arrays import Arrays
from ..protocol import ACCURACY, MDPSOLVER_PYTHON, Job
from ..worker import timed, warm_time
from . import by_hand

HORIZON, EPISODES, STEPS = 50, 1000, 100
_DENSE_CHAINS = 3000  # states; QuantEcon's stationary distribution expands a sparse chain


class Timing(NamedTuple):
    name: str
    seconds: float  # or the limit, where there is no answer
    answer: np.ndarray | None


def first_actions(model: Arrays) -> np.ndarray:
    return model.rewards.argmax(1)


def as_episodic(model: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """Rewards that are all costs, and the terminal states: about one in a hundred."""
    return model.rewards - 1.1, np.arange(len(model.rewards)) % 97 == 0


def step_discounts(model: Arrays) -> np.ndarray:
    return 1 - 0.01 * (np.arange(len(model.rewards)) % 5)


def costs_of(model: Arrays) -> np.ndarray:
    """They rise with the rewards, so that a budget of 1 a step binds."""
    return model.rewards + np.roll(model.rewards, 1, 0)


def _jobs(name: str, model: Arrays, discount: float) -> Iterator[tuple[str, Callable[[], Job]]]:
    """Each setting, likeliest first, with a function that prepares it."""
    from quantecon.markov import MarkovChain, backward_induction

    policy, ddp = first_actions(model), functools.partial(sides.as_ddp, model, discount)

    def job(make: Callable[[], Any], call: Callable[[Any], Any]) -> Callable[[], Job]:
        return lambda: Job(functools.partial(call, make()))

    # The accuracy that jaxdp's default gives, where that is the coarser.
    rough = 1e-4 if model.rewards.dtype == np.float32 else 1e-8
    accuracy = max(ACCURACY, rough * abs(model.rewards).max() / (1 - discount))
    match name:
        case "solve" | "evaluate":
            if name == "evaluate":
                yield "QuantEcon direct", job(ddp, lambda ddp: ddp.evaluate_policy(policy))
                chain, rewards = model.chain(policy)
                ddp = functools.partial(sides.as_ddp, Arrays(chain, rewards[:, None]), discount)
            steps = (10, 4, 30, 100) + (None,) * (name == "solve")
            for setting, method in sides.ddp_methods(steps, accuracy).items():
                yield f"QuantEcon {setting}", job(ddp, method)
        case "discounts":
            ended = by_hand.with_ending(model, step_discounts(model))
            ddp = functools.partial(sides.as_ddp, ended, discount)
            for setting, method in sides.ddp_methods((30, 10, 100, None), accuracy).items():
                yield f"QuantEcon {setting}", job(ddp, lambda ddp, how=method: how(ddp)[:-1])
        case "entropic" | "cvar":
            solve = functools.partial(by_hand.relative_values, discount=discount)
            make = functools.partial(getattr(by_hand, name), model)
            yield "NumPy", job(make, lambda expect: solve(expect, model.rewards))
        case "budget":
            problem = model, costs_of(model), 1 / (1 - discount), discount
            make = functools.partial(by_hand.linear_program, *problem)
            for method in "highs-ipm", "highs-ds":
                yield method, job(make, lambda solve, method=method: solve(method))
        case "evaluate_finite":
            chain, rewards = model.chain(policy)
            backups = (lambda x: rewards + discount * (chain @ x)), 0 * rewards, HORIZON
            yield "SciPy", lambda: Job(lambda: by_hand.stages(*backups)[::-1])
        case "evaluate_average":
            chain, rewards = model.chain(policy)
            yield (
                "SciPy",
                lambda: Job(lambda: by_hand.relative_values(chain.dot, rewards[:, None], 1)),
            )
        case "distribution":
            chain, rewards = model.chain(policy)
            moves = chain.T.dot, np.full(len(rewards), 1 / len(rewards)), HORIZON
            yield "SciPy", lambda: Job(lambda: by_hand.stages(*moves))
        case "solve_finite":
            yield "QuantEcon", job(ddp, lambda ddp: backward_induction(ddp, HORIZON)[0])
        case "total reward":
            rewards, terminal = as_episodic(model)
            playing = sparse.diags(np.repeat(1.0 * ~terminal, rewards.shape[1]))
            ended = Arrays(playing @ model.matrix, rewards * ~terminal[:, None])
            for setting in "1e-07", "1e-09":
                pick = f"VI to a change of {setting}"
                yield "QuantEcon VI", lambda pick=pick: sides.backups_until_still(ended)[pick]
        case "solve_average":
            yield (
                "pymdptoolbox",
                lambda: sides.toolbox(sides.given, None).build(model)["relative VI"],
            )
        case "q_values":
            values = policy.astype(float)
            yield "SciPy", lambda: Job(lambda: model.q_values(values, discount))
        case "stationary_distribution" if len(policy) <= _DENSE_CHAINS:
            chain = model.chain(policy)[0]
            yield "QuantEcon", lambda: Job(lambda: MarkovChain(chain).stationary_distributions[0])
        case "simulate":
            chain, rewards = model.chain(policy)

            def returns(chain: Any) -> np.ndarray:
                visited = chain.simulate_indices(STEPS, num_reps=EPISODES, random_state=0)
                return rewards[visited] @ discount ** np.arange(STEPS)

            yield "QuantEcon", job(lambda: MarkovChain(chain), returns)


def time_peers(name: str, model: Arrays, discount: float, limit: float) -> list[Timing]:
    timings: list[Timing] = []
    for setting, prepare in _jobs(name, model, discount):
        finished = [timing.seconds for timing in timings if timing.answer is not None]
        # A setting that has already lost need not finish.
        patience = (
            limit if name == "total reward" else min([limit, *(0.05 + 2 * x for x in finished)])
        )
        timings.append(Timing(setting, *_in_a_fork(prepare, patience)))
    listable = sparse.issparse(model.matrix) or model.matrix.size < 10**7
    if name == "solve_average" and listable and MDPSOLVER_PYTHON.exists():
        timings.append(Timing("mdpsolver", *_mdpsolver(model, limit)))
    return timings


def _mdpsolver(model: Arrays, limit: float) -> tuple[float, np.ndarray | None]:
    command = MDPSOLVER_PYTHON, "-m", f"{__package__}.outside"
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
        try:
            peer.stdin.write(pickle.dumps(model))
            peer.stdin.flush()
            peer.stdout.readline()
            seconds, gain = map(float, peer.communicate(timeout=3 * limit)[0].split())
            return seconds, np.array(gain)
        except subprocess.TimeoutExpired:
            return limit, None
        finally:
            peer.kill()


def _in_a_fork(prepare: Callable[[], Job], limit: float) -> tuple[float, np.ndarray | None]:
    context = multiprocessing.get_context("fork")
    inbox, outbox = context.Pipe(duplex=False)

    def measure() -> None:
        job = prepare()
        outbox.send("ready")
        answer, first = timed(job.call)
        outbox.send(np.asarray(job.read(answer), float))
        outbox.send(first if first > 1 else warm_time(job))

    child = context.Process(target=measure)
    child.start()
    outbox.close()
    try:
        inbox.recv()
        if not inbox.poll(limit):
            return limit, None
        answer = inbox.recv()
        return inbox.recv(), answer
    finally:
        child.kill()
        child.join()


def warm_up() -> None:
    """Compile QuantEcon's kernels once, for every fork to inherit."""
    plain, listed = arrays.dense_random(4, 2, 0), arrays.sparse_random(4, 2, 4, 0)
    for model in plain, listed, Arrays(*(x.astype(np.float32) for x in listed)):
        for name in "solve", "evaluate", "solve_finite", "stationary_distribution", "simulate":
            if name == "solve" or model.rewards.dtype == float:
                for _, prepare in _jobs(name, model, 0.5):
                    prepare().call()
