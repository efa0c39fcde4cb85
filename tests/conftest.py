import gc
from pathlib import Path

import pytest

from tests.shapes import ShapeCheck

ROOT = Path(__file__).resolve().parents[1]

# Tracing makes millions of objects that live on, and collecting often would only scan them again.
gc.set_threshold(100_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("first_is_quick"):
            if item.function in seen:
                item.add_marker(pytest.mark.slow)
            seen.add(item.function)
    # The examples are the longest tests, and at the end they would leave a core idle.
    items.sort(key=lambda item: item.path.name not in ("test_docs.py", "test_api_reference.py"))


@pytest.fixture(scope="session")
def shape_check():
    with ShapeCheck(ROOT / "jaxdp", ROOT / "envs") as check:
        yield check


@pytest.fixture(autouse=True)
def shapes_match_annotations(shape_check):
    yield
    faults, shape_check.faults = shape_check.faults, []
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)


@pytest.fixture(scope="session")
def shared():
    """A folder of public reference data beside the checkout, which is not part of the project."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("no reference data beside the checkout")
    return folder
