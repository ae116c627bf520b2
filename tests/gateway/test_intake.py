"""gRPC messages are read in turns, within the budget for bodies."""

import asyncio

import pytest

from envelopes._server import budget as budget_module
from envelopes._server.budget import Budget
from envelopes._server.grpc import intake as intake_module
from envelopes._server.grpc.intake import Intake

SIZE = 1 << 20


class Call:
    def __init__(self, started, seconds=0.001):
        self.started, self.seconds = started, seconds

    async def read(self):
        self.started.append(self)
        await asyncio.sleep(self.seconds)
        return bytes(SIZE)


def test_a_burst_is_read_only_as_room_is_made():
    async def burst():
        budget, started = Budget(2 * SIZE + SIZE // 2, SIZE), []
        intake = Intake(budget)
        reads = [asyncio.ensure_future(intake.read(Call(started))) for _ in range(10)]
        await asyncio.sleep(0.2)
        assert (sum(read.done() for read in reads), len(started)) == (2, 4)
        reads.pop().cancel()
        for read in asyncio.as_completed(reads):
            budget.give_back(len(await read))
        assert (len(started), budget.held) == (9, 0)

    asyncio.run(burst())


def test_silent_callers_lose_their_turns(monkeypatch):
    monkeypatch.setattr(intake_module, "_PATIENCE_SECONDS", 0.01)

    async def behind_a_crowd():
        intake = Intake(Budget(SIZE, SIZE))
        silent = [asyncio.ensure_future(intake.read(Call([], 3600))) for _ in range(100)]
        await asyncio.sleep(0)
        return len(await asyncio.wait_for(intake.read(Call([])), 30)), any(read.done() for read in silent)

    assert asyncio.run(behind_a_crowd()) == (SIZE, False)


def test_with_no_room_a_message_is_refused_and_its_turn_goes_on(monkeypatch):
    monkeypatch.setattr(budget_module, "_WAIT_SECONDS", 0.01)

    async def twice():
        budget = Budget(SIZE, SIZE)
        intake = Intake(budget)
        await intake.read(Call([]))
        with pytest.raises(Exception, match="--max-pending-bytes"):
            await intake.read(Call([]))
        budget.give_back(SIZE)
        return len(await asyncio.wait_for(intake.read(Call([])), 0.5))

    assert asyncio.run(twice()) == SIZE
