"""Handlers whose requests say how they are to end. Each call is noted in the file that CALLS names."""

import asyncio
import ctypes
import os
import subprocess
import time

import numpy as np
import torch
from ts.handler_utils.utils import send_intermediate_predict_response

from envelopes import RequestError


def obeys(rows, context):
    orders = _noted(rows)
    for order in orders:
        _suffer(order)
        time.sleep(3600 if order == "hang" else float(order[5:]) if order.startswith("sleep") else 0)
    if "take turns" in orders:
        for index in [*range(len(orders))] * 20:
            send_intermediate_predict_response({index: "."}, {index: context.request_ids[index]}, "ok", 200, context)
            time.sleep(0.01)
    return [_answer(order, context) for order in orders]


async def _obeys_later(rows, context):
    orders = _noted(rows)
    for order in orders:
        _suffer(order)
        time.sleep(3600 * (order == "block"))
        await asyncio.sleep(3600 if order == "hang" else float(order[5:]) if order.startswith("sleep") else 0)
    return [_answer(order, context) for order in orders]


def obeys_later(rows, context):
    return rows and _obeys_later(rows, context)


def _noted(rows):
    orders = [bytes(row.get("body") or row["data"]).decode() for row in rows or ()]
    with open(os.environ["CALLS"], "a") as file:
        file.writelines(f"{order[:40]}\n" for order in orders)
    return orders


def _suffer(order):
    if order == "exit":
        os._exit(3)
    if order == "segfault":
        ctypes.string_at(0)
    if order == "poison":
        raise RuntimeError("CUDA error: device-side assert triggered")
    if order == "quote poison":
        raise RequestError("CUDA error: device-side assert triggered")


def _answer(order, context):
    if order == "pid":
        return str(os.getpid())
    if order == "draw":
        return str([np.random.rand(), torch.rand(1).item()])
    if order == "child":
        return str(subprocess.Popen(["sleep", "600"]).pid)
    if order == "shout":
        print("Backend worker process died.\n" + "x" * 200 * 1000)
    if order.startswith("flood"):
        for count in range(int(order[5:])):
            send_intermediate_predict_response([bytes(1 << 16)], context.request_ids, "ok", 200, context)
            with open(os.environ["CALLS"] + ".chunks", "w") as file:
                file.write(f"{count + 1:9}")
    if order == "stream and exit":
        send_intermediate_predict_response(["half"], context.request_ids, "ok", 200, context)
        os._exit(3)
    return order
