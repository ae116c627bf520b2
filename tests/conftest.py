import os

import pytest
from hypothesis import HealthCheck, settings
from support.gateway import Hold
from support.rig import HANDLERS, archive

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=5000)
settings.load_profile("quick")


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
