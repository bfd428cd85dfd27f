"""`pytest --fast` leaves out the tests that slow.txt lists and those that use real weights, and turns the hub off."""

import os
from pathlib import Path

import pytest
from huggingface_hub import constants as hub_constants

TESTS = Path(__file__).parents[1]
LINES = [line for line in (TESTS / "slow.txt").read_text().splitlines() if line and not line.startswith("#")]
IS_SLOW = {line.removeprefix("!"): not line.startswith("!") for line in LINES}  # by the start of a test's id


def is_slow(name):
    longest = max((start for start in IS_SLOW if name.startswith(start)), key=len, default=None)
    return IS_SLOW.get(longest, False)


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="Run only the fast tier of tests, without the network.")


def pytest_configure(config):
    if config.getoption("fast"):
        os.environ["HF_HUB_OFFLINE"] = "1"
        hub_constants.HF_HUB_OFFLINE = True


def pytest_ignore_collect(collection_path, config):
    """A file without a fast test is not even imported."""
    if config.getoption("fast") and collection_path.is_relative_to(TESTS) and collection_path.match("test_*.py"):
        name = collection_path.relative_to(TESTS).as_posix()
        if is_slow(name) and all(slow for start, slow in IS_SLOW.items() if start.startswith(name)):
            return True
    return None


@pytest.hookimpl(tryfirst=True)  # before -k narrows the items
def pytest_collection_modifyitems(config, items):
    if not config.getoption("fast"):
        return
    names = {item: item.nodeid.removeprefix("tests/") for item in items}
    if config.args_source == pytest.Config.ArgsSource.TESTPATHS:  # so every test that a line can name is here
        for start in IS_SLOW:
            if not ((TESTS / start).exists() or any(name.startswith(start) for name in names.values())):
                raise pytest.UsageError(f"No test matches {start} in tests/slow.txt. Correct or remove that line.")
    left_out = {item for item, name in names.items() if is_slow(name) or "real" in item.fixturenames}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
