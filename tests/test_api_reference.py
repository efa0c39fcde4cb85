"""Every public name has an example in its docstring, and the example prints what it says."""

import doctest
import inspect
import re
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import pyplot

import jaxdp
from jaxdp import bellman, display, envs, risk
from jaxdp.model import Space
from jaxdp.model.mdp import Options
from jaxdp.solvers.result import History

ROOT = Path(__file__).resolve().parents[1]
SITE = tomllib.loads((ROOT / "zensical.toml").read_text("utf-8"))["project"]
FILTERS = SITE["plugins"]["mkdocstrings"]["handlers"]["python"]["options"]["filters"]
HIDDEN = re.compile("|".join(pattern.removeprefix("!") for pattern in FILTERS))
IMPORTS = {"jax": jax, "jnp": jnp, "np": np, "jaxdp": jaxdp, "display": display, "envs": envs}

EXPORTS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jaxdp, bellman, risk, display, envs)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
TYPES = {
    "jaxdp.model.Space": Space,
    "jaxdp.model.mdp.Options": Options,
    "jaxdp.solvers.result.History": History,
}
METHODS = {
    f"{path}.{name}": getattr(owner, name)
    for path, owner in (EXPORTS | TYPES).items()
    if inspect.isclass(owner)
    for name, member in vars(owner).items()
    if isinstance(member, classmethod) or inspect.isfunction(member)
    if not HIDDEN.match(name)
}


def test_every_example_prints_what_it_says(subtests, tmp_path, monkeypatch):
    # As one test they stay in one process, and share what they compile.
    monkeypatch.chdir(tmp_path)
    assert {"jaxdp.solve", "jaxdp.envs.gridworld"} <= EXPORTS.keys()
    assert "jaxdp.MDP.from_dense" in METHODS
    for name, public in (EXPORTS | TYPES | METHODS).items():
        with subtests.test(name):
            scope = IMPORTS | {"__name__": "__main__"}
            test = doctest.DocTestParser().get_doctest(public.__doc__ or "", scope, name, None, 0)
            assert test.examples, f"{name} needs an example in its docstring"
            report = []
            runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE)
            assert not runner.run(test, out=report.append).failed, "".join(report)
    pyplot.close("all")


def test_the_reference_lists_every_public_name():
    pages = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/*.md"))
    listed = {"jaxdp." + name for name in re.findall(r"^::: (?:jaxdp\.)?(\S+)", pages, re.M)}
    assert (EXPORTS | TYPES).keys() - listed == set()
