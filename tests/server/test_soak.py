import pytest

from benchmarks.soak import soak


@pytest.mark.slow
@pytest.mark.server
@pytest.mark.parametrize("route", ["direct", "native"])
def test_a_short_soak(route):
    outcome = soak(route, seconds=10)
    deadly = {"leaving", "exiting", "segfaulting", "hanging"} if route == "native" else set()
    assert set(outcome.requests) == {"good", "malformed", "crashing", *deadly}
    # Java's heap takes minutes to reach its working size.
    growth = {name: sizes[-1] - sizes[1] for name, sizes in outcome.megabytes.items() if not name.startswith("java")}
    assert max(growth.values()) < 20, outcome
