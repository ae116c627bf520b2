"""Handlers for sequence batching, continuous batching, and the nodes of workflows."""

import json
import os
import time

from ts.handler_utils.utils import send_intermediate_predict_response

_totals, _left = {}, {}


def totals(rows, context):
    """Adds up each sequence's numbers. A 0 ends it, and a negative number ends the worker."""
    answers = []
    for index, row in enumerate(rows or ()):
        key, number = context.get_sequence_id(index), row["data"][0] if "data" in row else int(row["body"])
        if number < 0:
            os._exit(1)
        if context.get_request_header(index, context.header_key_sequence_start):
            _totals[key] = 0
        _totals[key] = _totals.get(key, 0) + number
        context.set_response_header(index, context.header_key_sequence_id, key)
        if not number:
            context.set_response_header(index, context.header_key_sequence_end, key)
        answers.append(_totals[key])
    return answers


def countdown(rows, context):
    """Each step says what is left, how many requests are in the batch, and whether its row was empty."""
    if rows is None:
        return None
    ids = list(context.request_ids.values())
    for key, row in zip(ids, rows):
        if row.get("body") == b"alone":
            context.stopping_criteria = None
            send_intermediate_predict_response(["first "], context.request_ids, "ok", 200, context)
            return ["last"]
        _left[key] = _left[key] - 1 if key in _left else int(row["body"])
    time.sleep(0.02)
    context.stopping_criteria = [lambda step: step.startswith("0/")] * len(ids)
    return [f"{_left[key]}/{len(ids)}/{len(row)} " for key, row in zip(ids, rows)]


def step(rows, context):
    """Says what it was given. TorchServe loses an answer that comes before it has begun to wait for it."""
    if rows is None:
        return None
    time.sleep(0.1)
    if rows[0].get("body") == b"fail":
        raise ValueError
    fields = {name: bytes(value).decode() for name, value in sorted(rows[0].items())}
    return [json.dumps({context.model_name: fields, "header": context.get_request_header(0, "x-own")})]
