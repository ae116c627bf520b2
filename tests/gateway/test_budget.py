"""The budget's rules, with no sockets."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envelopes._engine.errors import Refusal
from envelopes._server.budget import Budget, Hold


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 100)), max_size=12), st.integers(100, 400), st.data())
def test_uploads_in_any_order_all_finish_within_the_limit(bodies, limit, data):
    budget = Budget(limit, 10)
    uploads = {Hold(budget, model): total for model, total in bodies}
    while uploads:
        can_go_on = [hold for hold, total in uploads.items() if hold.take(hold.size, total)]
        assert can_go_on
        hold = can_go_on[data.draw(st.integers(0, len(can_go_on) - 1))]
        total = uploads[hold]
        assert hold.take(min(total, hold.size + data.draw(st.integers(20, 60))), total)
        assert budget.held == sum(one.size for one in uploads) <= limit
        if hold.size == total:
            hold.release()
            del uploads[hold]
    assert (budget.held, budget.shares) == (0, {})


def backlog(budget, model):
    holds = [Hold(budget, model) for _ in range(budget.limit)]
    return [hold for hold in holds if hold.take(1, 1)]


def test_each_backlog_leaves_a_third_of_the_room():
    budget = Budget(900, 10)
    assert [len(backlog(budget, model)) for model in "abc"] == [600, 200, 67]


def test_a_body_that_names_its_own_model_counts_against_that_one():
    budget = Budget(900, 10)
    backlog(budget, "slow")
    to_slow, to_idle = Hold(budget), Hold(budget)
    assert (to_slow.take(50, 50), to_idle.take(50, 50)) == (True, True)
    to_idle.assign("idle")
    with pytest.raises(Refusal, match="--max-pending-bytes"):
        to_slow.assign("slow")
    assert budget.shares == {"slow": 600, "idle": 50}


def test_a_waiter_stays_for_as_long_as_the_line_moves():
    async def wait():
        budget = Budget(1000, 0.04)
        ahead, behind = Hold(budget), Hold(budget)
        assert (behind.take(1, 900), ahead.take(200, 900)) == (True, True)
        waiting = asyncio.ensure_future(behind.wait(2, 900))
        for size in range(201, 280):
            ahead.take(size, 900)
            await asyncio.sleep(0.005)
        assert not waiting.done()
        ahead.release()
        await waiting
        return budget.held

    assert asyncio.run(wait()) == 2
