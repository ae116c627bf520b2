import pytest
from support.rig import HANDLERS, archive


@pytest.fixture(scope="session")
def probe_store(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    archive(store, "rows", HANDLERS / "rows:obeys")
    return store
