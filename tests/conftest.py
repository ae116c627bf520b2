import compileall
import contextlib
import os
import sys

import psutil
import pytest
from hypothesis import HealthCheck, settings
from support import warm
from support.gateway import Hold, survivors
from support.manual import ROOT
from support.rig import HANDLERS, archive, wait_for

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=5000)
settings.load_profile("quick")

TEMPLATES = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the soaks, and the tests that download large models")
    parser.addoption("--cold", action="store_true", help="start each program afresh, not as a fork (support/warm.py)")


def pytest_configure(config):
    # Under PYTHONDONTWRITEBYTECODE every process would compile the package again, which takes a second.
    compileall.compile_dir(ROOT / "envelopes", quiet=2)
    config.stash[TEMPLATES] = templates = warm.Templates()
    config.add_cleanup(templates.close)
    if sys.platform == "linux" and not config.option.cold:
        templates.install()


def pytest_collection_modifyitems(config, items):
    if not config.option.slow:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    uses_transformers = item.get_closest_marker("huggingface") or ROOT / "tests/models" in item.path.parents
    item.config.stash[TEMPLATES].libraries = warm.HUGGING_FACE if uses_transformers else warm.TORCH


@pytest.fixture(scope="session", autouse=True)
def _no_process_is_left(pytestconfig):
    yield
    started = psutil.Process().children(recursive=True)
    pytestconfig.stash[TEMPLATES].close()
    with contextlib.suppress(TimeoutError):  # a process that was killed takes a moment to go
        wait_for(lambda: not survivors(started), 10)
    left = {}
    for process in survivors(started):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "multiprocessing.resource_tracker" not in (command := " ".join(process.cmdline())):  # it ends with us
                left[process.pid] = command
                process.kill()
    assert not left


@pytest.fixture
def hold(tmp_path_factory):
    held = Hold(tmp_path_factory.mktemp("hold"))
    yield held
    held.release()


@pytest.fixture(scope="session")
def rows_store(tmp_path_factory):
    store = tmp_path_factory.mktemp("rows-store")
    archive(store, "rows", HANDLERS / "rows:obeys")
    return store
