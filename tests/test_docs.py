"""Every example in the README and the manual runs."""

import re
import shlex
from pathlib import Path

import pytest

from jaxdp.cli import main

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("jaxdp ")]


def as_case(page):
    """`.ci/run` types the README itself, so the quick tests need not."""
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page == PAGES[0]))


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if blocks(page, "python")])
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("command", [c for page in PAGES for c in commands(page)], ids=" ".join)
def test_commands_run(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert not main(command[1:])
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#:]+)[#)]", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_gallery_shows_every_experiment():
    gallery = (ROOT / "docs/gallery.md").read_text("utf-8")
    scripts = {path.stem for path in ROOT.glob("experiments/[!_]*.py")}
    assert set(re.findall(r"^python experiments/(\w+)\.py", gallery, re.M)) == scripts
    assert set(re.findall(r"\(images/(\w+)\.png\)", gallery)) == scripts
