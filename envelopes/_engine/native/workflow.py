"""Runs TorchServe's workflows."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from envelopes._engine.console import say
from envelopes._engine.engine import Engine, Outcome, Stream
from envelopes._engine.errors import UNAVAILABLE, LoadFailed, Refusal, error_summary, too_large
from envelopes._engine.native.pool import BACK_OFF_SECONDS, Pool, Resources
from envelopes._engine.plan import ModelPlan, why_java_is_needed
from envelopes._engine.servable import Servable
from envelopes._engine.workflow_spec import Node, read_nodes
from envelopes._protocols.call import WORKFLOW_ROUTE, Call
from envelopes._protocols.v2_framing import JSON_LENGTH_HEADER
from envelopes._tensors.errors import ConfigError, quote
from envelopes._tensors.messages import JSON_HEADERS, Reply, error_text
from envelopes._tensors.torchserve_errors import torchserve_json

_ABOUT_THE_BODY = (JSON_LENGTH_HEADER, "content-encoding")
_FAILED = "InternalServerException"


class Workflow:
    """To the engine it is one more pool, which is ready when all its nodes are.

    Each node is a model among the engine's `pools` that the catalogue does not list, and each step an inner call, as
    a pipeline's is.
    """

    def __init__(
        self, plan: ModelPlan, resources: Resources, engine: Engine, pools: dict[Servable, Pool | Workflow]
    ) -> None:
        self.servable = Servable.planned(plan)
        self.servable.is_on_demand = resources.scaling.on_demand
        self._plan, self._resources, self._engine, self._engines_pools = plan, resources, engine, pools
        self._nodes: list[Node] = []  # each after its parents
        self._pools: dict[str, Pool] = {}
        self._running: set[asyncio.Future[Outcome]] = set()
        self._is_closed = False

    @property
    def depth(self) -> int:
        return sum(pool.depth for pool in self._pools.values())

    async def install(self) -> None:
        resources = self._resources
        try:
            nodes = await asyncio.to_thread(read_nodes, self._plan, resources.properties, resources.scaling.autoscale)
        except ConfigError as error:
            raise LoadFailed(str(error)) from None
        for node in nodes:
            if reason := why_java_is_needed(node.plan.archive):
                raise LoadFailed(f"its node {node.name} {reason}, which needs --engine torchserve")
        self._nodes = [] if self._is_closed else nodes
        self.servable.nodes = [node.plan for node in nodes]
        self._pools = {node.name: Pool(node.plan, resources, self._publish) for node in self._nodes}
        self._engines_pools.update((pool.servable, pool) for pool in self._pools.values())

    async def start(self, is_lazy: bool) -> str:
        while not (self._nodes or self._is_closed):
            try:
                await self.install()
            except LoadFailed as failure:  # a node's archive may yet come
                self.servable.report_failed_load(str(failure))
                await asyncio.sleep(BACK_OFF_SECONDS[2])
        await asyncio.gather(*(pool.start(is_lazy) for pool in self._pools.values()))
        return self.servable.load_error

    async def scale(self, min_workers: int, max_workers: int) -> str:
        """Its nodes have the workers that its spec gives them, so none at all can only mean that it is to go."""
        while not max_workers and self._running:
            await asyncio.wait(self._running)
        return await self.start(is_lazy=False) if max_workers and self._nodes else ""

    async def close(self) -> None:
        self._is_closed = True
        await asyncio.gather(*(pool.close() for pool in self._pools.values()))
        for pool in self._pools.values():
            self._engines_pools.pop(pool.servable, None)

    def submit(self, call: Call) -> asyncio.Future[Outcome]:
        task: asyncio.Future[Outcome] = asyncio.ensure_future(self._run(call))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    def _publish(self) -> None:
        servable, nodes = self.servable, {name: pool.servable for name, pool in self._pools.items()}
        servable.workers = [worker for node in nodes.values() for worker in node.workers]
        servable.restarts = sum(node.restarts for node in nodes.values())
        servable.load_seconds = max(node.load_seconds or 0 for node in nodes.values()) or None
        if all(node.is_ready for node in nodes.values()) and not all(node.has_loaded for node in nodes.values()):
            servable.set_asleep()
        else:
            servable.set_ready(all(node.is_ready for node in nodes.values()))
        errors = (f"its node {name}: {error_summary(one.load_error)}" for name, one in nodes.items() if one.load_error)
        servable.load_error = next(errors, "")

    async def _run(self, call: Call) -> Reply:
        steps: dict[str, asyncio.Future[Reply]] = {}
        for node in self._nodes:
            steps[node.name] = asyncio.ensure_future(self._step(node, call, {one: steps[one] for one in node.parents}))
        try:
            await asyncio.gather(*steps.values())
        finally:
            for step in steps.values():
                step.cancel()
        leaves = {node.name: steps[node.name].result() for node in self._nodes if node.is_leaf}
        if len(leaves) > 1:
            return Reply(torchserve_json({name: self._parsed(name, reply) for name, reply in leaves.items()}))
        (reply,) = leaves.values()
        # Binary v2 cannot be read without its headers. Anything else TorchServe calls JSON.
        return Reply(reply.body, reply.headers if JSON_LENGTH_HEADER in reply.headers else JSON_HEADERS)

    async def _step(self, node: Node, outer: Call, parents: Mapping[str, asyncio.Future[Reply]]) -> Reply:
        inputs = {name: await parent for name, parent in parents.items()}
        model = self._pools[node.name].servable
        for _ in range(node.retries + 1):
            if not model.takes_requests:
                raise Refusal(503, f"the node {quote(node.name)} of {self.servable.title} has no worker", UNAVAILABLE)
            must_load = model.is_on_demand and not any(worker.is_ready for worker in model.workers)
            inner, job = self._engine.inner_call([outer], _inner_call(outer, inputs)), None
            try:
                job = inner.to_node(model)
                reply = await asyncio.wait_for(
                    self._whole(job), node.timeout / 1000 + must_load * model.settings.startup_timeout
                )
                inner.status = reply.status
                if reply.status < 400:
                    return reply
                cause = error_text(reply.status, reply.body)
            except asyncio.TimeoutError:
                inner.status, cause = 504, f"it ran past its timeout-ms of {node.timeout}"
            except Refusal as refusal:
                inner.status, cause = refusal.status, str(refusal)
                if job is None:  # a full queue is the caller's to hear of
                    raise
            finally:
                if job is not None:
                    job.cancel()
                inner.end()
        message = f"the node {quote(node.name)} of {self.servable.title} failed: {cause}"
        say(f"Request {outer.id}: {quote(message)}")
        raise Refusal(500, message, _FAILED, f"Error executing {node.name}")

    async def _whole(self, job: asyncio.Future[Outcome]) -> Reply:
        outcome = await job
        if not isinstance(outcome, Stream):
            return outcome
        body = bytearray()
        while (chunk := await outcome.read()) is not None:
            body += chunk
            if len(body) > self._resources.max_bytes:
                raise too_large(self._resources.max_bytes, "reply")
        last = outcome.last
        return last if last.status >= 400 else Reply(bytes(body + last.body), outcome.headers, outcome.status)

    def _parsed(self, name: str, reply: Reply) -> Any:
        try:
            return json.loads(reply.body)
        except (ValueError, RecursionError):
            message = f"{self.servable.title} ends in several nodes, so each must give JSON, and {quote(name)} did not"
            raise Refusal(500, message, _FAILED) from None


def _inner_call(outer: Call, inputs: Mapping[str, Reply]) -> Call:
    """Every node sees the caller's headers. A lone parent's answer is the row's `body`; several go by their names."""
    if not inputs:
        call = Call("", dict(outer.headers), outer.content_type, outer.body, outer.size)
    else:
        headers = {name: text for name, text in outer.headers.items() if name.lower() not in _ABOUT_THE_BODY}
        call = Call("", headers, "", (), 0)
        first, *others = inputs.values()
        if others:
            call.fields = [(name, reply.body) for name, reply in inputs.items()]
        else:
            call.body, call.size = [first.body], len(first.body)
        if not others and JSON_LENGTH_HEADER in first.headers:
            headers[JSON_LENGTH_HEADER] = first.headers[JSON_LENGTH_HEADER]
    call.route = WORKFLOW_ROUTE
    return call
