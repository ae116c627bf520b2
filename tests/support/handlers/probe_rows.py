"""Row handlers that know nothing of envelopes."""

import asyncio
import os
import time

import torch
from ts.handler_utils.utils import send_intermediate_predict_response
from ts.utils.util import PredictionException


def commands(rows, context):
    """A v2 input's name says what to do."""
    return rows and [_obey(row, index, len(rows), context) for index, row in enumerate(rows)]


def _obey(row, index, count, context):
    name = row["name"]
    if name == "crash":
        raise RuntimeError("a secret\nTorch worker started.")
    if name == "die":
        os._exit(1)
    if name == "sleep":
        time.sleep(row["data"][0])
    if name == "large":
        return "x" * int(row["data"][0])
    if name == "count":
        return count
    if name == "explained":
        return context.get_request_header(0, "explain")
    if name == "trace":
        return context.get_request_header(index, "traceparent")
    if name == "odd-header":
        context.set_response_header(index, "x-count", count)
        context.set_response_status(200, "très bien", index)
    return row["data"]


def streams(rows, context):
    if rows:
        for step in range(2):
            chunks = [f"{row['data']}{step} " for row in rows]
            send_intermediate_predict_response(chunks, context.request_ids, "ok", 200, context)
        return [row["data"] for row in rows]


def plain(rows, context):
    """Tells what arrived, or does what the body says."""
    return rows and [_plain_answer(row, index, context) for index, row in enumerate(rows)]


def _plain_answer(row, index, context):
    command = row.get("body")
    if command == b"crash":
        raise RuntimeError
    if command == b"decline":
        raise PredictionException("declined", 422)
    if command == b"status":
        context.set_response_status(404, "Nowhere", index)
        context.set_response_content_type(index, "text/html")
        return "<p>no</p>"
    if command == b"unwritable":
        return object()
    return torch.ones(2) if command == b"tensor" else {"row": repr(row)}


def shows(rows, context):
    return rows and [{"row": repr(row), "score": 0.5} for row in rows]


def exclaims(rows, context):
    time.sleep(0.3)  # TorchServe queues a workflow node's job before it listens, and so can miss a quick answer
    return rows and [_exclaimed(row) for row in rows]


def _exclaimed(row):
    text = b"+".join(bytes(row[key]) for key in sorted(row))
    if text == b"crash":
        raise RuntimeError
    return text + b"!"


_totals = {}


def accumulates(rows, context):
    """Keeps a running total for each sequence."""
    totals = []
    for index, row in enumerate(rows or ()):
        sequence = context.get_sequence_id(index)
        context.set_response_header(index, context.header_key_sequence_id, sequence)
        _totals[sequence] = _totals.get(sequence, 0) + row["data"][0]
        totals.append(_totals[sequence])
    return totals


def awaits(rows, context):
    async def answer():
        await asyncio.sleep(rows[0]["data"][0])
        return [1 / row["data"][0] for row in rows]

    # TorchServe loses an async worker that loads before its frontend has begun to wait.
    return answer() if rows else time.sleep(2)
