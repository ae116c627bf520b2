"""Sleeps in a thread for as many seconds as it is sent, and answers with its process id."""

import asyncio
import os
import time

from envelopes import TensorHandler


class Threaded(TensorHandler):
    async def predict(self, inputs):
        await asyncio.to_thread(time.sleep, float(inputs["x"][0]))
        return {"pid": [os.getpid()]}
