"""`--engine torchserve`: starts a TorchServe with no models, attaches to it, and registers each model there."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import shutil
import textwrap
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from envelopes._archive import MANIFEST
from envelopes._engine.console import say
from envelopes._engine.engine import Outcome
from envelopes._engine.errors import Refusal
from envelopes._engine.plan import ModelPlan
from envelopes._engine.servable import NO_ERROR, Servable
from envelopes._engine.torchserve.api import LOAD_SECONDS, RETRY_SECONDS, Registration, TorchServeApi, segment
from envelopes._engine.torchserve.attached import AttachedEngine
from envelopes._engine.torchserve.connections import Unreachable
from envelopes._engine.torchserve.process import TorchServeProcess
from envelopes._engine.torchserve.remote_model import POLL_SECONDS, RemoteModel
from envelopes._engine.workflow_spec import read_nodes
from envelopes._protocols.call import Call
from envelopes._tensors.errors import ConfigError

TORCHSERVES_ENVELOPES = ("body", "json", "kserve", "kservev2")

_FOLLOW_SECONDS = 0.1
_FIRST_PAUSE_SECONDS = 5
_FRONTENDS_CONFIG = ".envelopes-frontend.yaml"
_NEVER_GIVE_UP_SECONDS = 2_000_000  # TorchServe counts the milliseconds in 32 bits


class _OwnModel(RemoteModel):
    """TorchServe holds one model for each name and version, so one that replaces another has a `mark`: `~2`."""

    def __init__(self, api: TorchServeApi, plan: ModelPlan, mark: str, store: Path) -> None:
        names = (plan.name + mark, "") if plan.archive.is_workflow else (plan.name, plan.version + mark)
        super().__init__(api, Servable.planned(plan), *names)
        self.plan, self.folder = plan, store / uuid.uuid4().hex
        seconds = plan.archive.config.get("maxRetryTimeoutInSec")
        self.retry_seconds = seconds if type(seconds) is int and seconds > 0 else RETRY_SECONDS
        self.is_registered = False
        self.failure = ""  # of a load, since it was last scaled
        self.serving: set[str] = set()  # workers that have been seen ready since they last started
        self._is_open = asyncio.Event()
        self._is_open.set()

    @property
    def is_settled(self) -> bool:
        workers, (least, most) = self.servable.workers, self.servable.settings[:2]
        has_enough = self.servable.is_ready if self.servable.is_workflow else least <= len(workers) <= most
        return has_enough and all(worker.is_ready for worker in workers)

    async def infer(self, call: Call, names_version: bool) -> Outcome:
        await self._is_open.wait()
        return await super().infer(call, names_version)

    def fail(self, error: str) -> None:
        self.failure = error.replace(f"{self.folder}/", "")
        self.note_failure()
        self.servable.report_failed_load(self.failure)

    async def register(self, properties: Mapping[str, str]) -> None:
        """Starts no worker of a model. Returns when its requirements are installed.

        The frontend reads the manifest and model-config.yaml only now, and a worker reads them again as it starts. So
        the frontend is shown ours, with the plan's settings, and the archive's own are put back for the handler.
        """
        archive, settings, folder = self.plan.archive, self.plan.settings, self.folder
        if archive.is_workflow:
            self.servable.nodes = [node.plan for node in read_nodes(self.plan, properties)]
            for path in {archive.path, *(node.archive.path for node in self.servable.nodes)}:
                (folder.parent / path.name).unlink(missing_ok=True)
                (folder.parent / path.name).symlink_to(path.absolute())
            query = f"url={segment(archive.path.name)}&workflow_name={segment(self.name)}"
            await self.api.manage("POST", f"/workflows?{query}", LOAD_SECONDS)
            return
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
        await asyncio.to_thread(archive.unpack, folder, self.plan.copies_folder)
        config = {key: value for key, value in archive.config.items() if key not in ("minWorkers", "maxWorkers")}
        config.update(batchSize=settings.batch_size, maxBatchDelay=settings.max_batch_delay)
        config.update(responseTimeout=settings.response_timeout, startupTimeout=settings.startup_timeout)
        config.update(jobQueueSize=settings.queue_size, maxRetryTimeoutInSec=_NEVER_GIVE_UP_SECONDS)
        model = {**archive.manifest["model"], "modelName": self.name, "modelVersion": self.version}
        model.update(handler=archive.handler, configFile=_FRONTENDS_CONFIG)
        own_manifest = (folder / MANIFEST).read_bytes()
        (folder / MANIFEST).unlink()  # a copy may be read-only
        (folder / MANIFEST).write_text(json.dumps({**archive.manifest, "model": model}))
        (folder / _FRONTENDS_CONFIG).write_text(yaml.safe_dump(config, sort_keys=False))
        query = f"batch_size={settings.batch_size}&max_batch_delay={settings.max_batch_delay}&initial_workers=0"
        try:
            await self.api.manage("POST", f"/models?url={folder.name}&{query}", LOAD_SECONDS)
        except Refusal:
            with contextlib.suppress(Refusal):  # it stays listed if its requirements fail to install
                await self.api.manage("DELETE", self.path, LOAD_SECONDS)
            raise
        (folder / MANIFEST).write_bytes(own_manifest)
        (folder / _FRONTENDS_CONFIG).unlink()

    async def resize(self) -> None:
        """As under TorchServe, a model grows to its least number of workers, and shrinks only to its most.

        New requests wait while a worker goes. Now and then they are let through, lest a long stream hold them for good.
        """
        workers, (least, most) = self.servable.workers, self.servable.settings[:2]
        count, seconds = least and min(max(len(workers), least), most), _FIRST_PAUSE_SECONDS
        try:
            while any(worker.is_ready for worker in workers[count:]):  # TorchServe removes the last
                self._is_open.clear()
                await asyncio.sleep(POLL_SECONDS)  # for those that were let through to be counted
                if await self.drain(seconds):
                    break
                self._is_open.set()
                seconds *= 2
            await self.scale(count, count)
        finally:
            self._is_open.set()


class StartedEngine(AttachedEngine):
    """`plans` are the first models, each name's default before its other versions."""

    models: dict[Servable, _OwnModel]  # type: ignore[assignment]

    def __init__(
        self, plans: Sequence[ModelPlan], properties: Mapping[str, str], max_bytes: int, verbose: bool
    ) -> None:
        self._process = TorchServeProcess(plans, properties, max_bytes, verbose)
        super().__init__(TorchServeApi(self._process.addresses))
        self._properties = properties
        self._changing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        for plan in plans:
            servable = self._new_model(plan).servable
            servable.is_required = True
            self.catalogue.add(servable)

    async def attach(self) -> None:
        await self._process.start()
        self.in_background(self._process.read_log(lambda *ended: self.in_background(self._note_end(*ended))))

    async def start(self) -> None:
        for model in self.models.values():
            self.in_background(self._load_first(model))
        await self._process.has_started.wait()
        self.in_background(self._follow())

    async def close(self) -> None:
        await super().close()
        self._process.close()

    async def load(self, plan: ModelPlan) -> Servable:
        return await asyncio.shield(self.in_background(self._load(self._new_model(plan))))

    async def unload(self, servable: Servable) -> None:
        if self.catalogue.is_default(servable) and (successor := self.catalogue.successor_of(servable)):
            await self.set_default(successor)
        self.catalogue.remove(servable)
        await asyncio.shield(self.in_background(self._remove(servable)))

    async def scale(self, servable: Servable, min_workers: int, max_workers: int) -> None:
        if servable.is_workflow:
            raise Refusal(400, f"{servable.title} takes its numbers of workers from its own specification")
        if model := self.models.get(servable):
            servable.settings = servable.settings._replace(min_workers=min_workers, max_workers=max_workers)
            await asyncio.shield(self.in_background(self._apply_settings(model)))

    async def set_default(self, servable: Servable) -> None:
        await self._tell_default(servable)
        self.catalogue.set_default(servable)

    async def refresh(self, name: str = "") -> None:
        pass  # nobody else changes this TorchServe

    async def lost(self) -> str:
        cause = await self._process.wait()
        self.catalogue.trouble = str(Unreachable())
        return f"TorchServe {cause}; run with --verbose for its whole log"

    def adopt(self, found: list[Registration], workflows: list[str]) -> None:
        for servable, model in self.models.items():
            has_failed = servable.load_error and not servable.is_ready
            if servable.is_workflow and model.name in workflows:
                model.update([one for one in found if one.name.startswith(f"{model.name}__")])
            else:
                model.update(own := [one for one in found if one.url == model.folder.name])
                model.answers_describe &= all(one.answers_describe for one in own)
            model.serving |= {worker.id for worker in servable.workers if worker.is_ready}
            if has_failed and servable.is_ready:
                say(f"Loaded {servable.title} after all")
            elif has_failed and not servable.takes_requests:
                model.recall()

    def knows_defaults(self) -> bool:
        return True

    def note_failed_look(self, refusal: Refusal) -> None:
        pass  # it is busy with a registration, or else `lost` tells of its end

    def _new_model(self, plan: ModelPlan) -> _OwnModel:
        taken, marks = {one.path for one in self.models.values()}, map("~{}".format, itertools.count(2))
        models = (_OwnModel(self.api, plan, mark, self._process.store) for mark in itertools.chain([""], marks))
        model = next(one for one in models if one.path not in taken)
        # Without an envelope of ours, a call for the schema would reach the handler, and only fail.
        is_off = str((plan.archive.config.get("envelope") or {}).get("enabled")).lower() == "false"
        model.answers_describe = not (is_off or self._properties["service_envelope"] in TORCHSERVES_ENVELOPES)
        self.models[model.servable] = model
        return model

    async def _load_first(self, model: _OwnModel) -> None:
        while model.servable in self.models and not model.is_registered:
            with contextlib.suppress(Refusal):  # which has been reported
                await self._apply_settings(model)
            with contextlib.suppress(Refusal):
                await self._tell_default(self.catalogue.find(model.plan.name))
            await asyncio.sleep(0 if model.is_registered else model.retry_seconds)

    async def _load(self, model: _OwnModel) -> Servable:
        servable = model.servable
        try:
            await self._apply_settings(model)
            with contextlib.suppress(Refusal):  # now, so that no request for metadata has to wait in its queue
                await self.schema(servable)
            if (self.catalogue.lookup(servable.name) or servable).version == servable.version:
                await self._tell_default(servable)
        except Refusal:
            await self._remove(servable)
            raise
        if replaced := self.catalogue.add(servable):
            self.in_background(self._remove(replaced))
        return servable

    async def _apply_settings(self, model: _OwnModel) -> None:
        """Raises if a worker fails to load. It is tried again all the same."""
        await self._process.has_started.wait()
        servable, model.failure = model.servable, ""
        least, most = servable.settings[:2]
        servable.settings = servable.settings.with_workers(least, most, self._process.gpu_count)
        if servable.is_switched_off:
            servable.set_ready(False)
            await model.drain()
            model.recall()
        async with self._changing[servable.name]:
            try:
                if servable in self.models and not model.is_registered:
                    await model.register(self._properties)
                    model.is_registered = True
                if model.is_registered and not servable.is_workflow:
                    await model.resize()
            except Unreachable:
                raise
            except (ConfigError, OSError, Refusal) as error:
                model.fail(str(error))
        await self.look(model.name)
        while model.is_registered and not (model.failure or model.is_settled):
            await asyncio.sleep(POLL_SECONDS)
        if model.failure:
            raise servable.load_refusal(model.failure)

    async def _tell_default(self, servable: Servable) -> None:
        """Requests name their version to TorchServe, except those with a query, whose route has no place for one."""
        model = self.models.get(servable)
        if model and model.is_registered and not servable.is_workflow:
            await self.api.manage("PUT", f"{model.path}/set-default")

    async def _remove(self, servable: Servable) -> None:
        if (model := self.models.get(servable)) is None:
            return
        await model.drain()
        model.recall()
        async with self._changing[servable.name]:
            was_registered, model.is_registered = model.is_registered, False
            others = [one for one, other in self.models.items() if other.name == model.name and other.is_registered]
            try:
                if was_registered and others:  # TorchServe keeps its default version while there is another
                    await self._tell_default(max(others, key=self.catalogue.is_default))
                if was_registered:
                    await self.api.manage("DELETE", model.path, LOAD_SECONDS)
            except Refusal as refusal:
                say(f"TorchServe did not remove {servable.title}: {refusal}")
            self.models.pop(servable, None)
        await asyncio.to_thread(shutil.rmtree, model.folder, ignore_errors=True)

    async def _follow(self) -> None:
        """TorchServe is asked only after a change or a death, until all is well."""
        while True:
            await asyncio.sleep(_FOLLOW_SECONDS)
            if any(model.is_registered and not model.is_settled for model in self.models.values()):
                await self.look()

    async def _note_end(self, worker_id: str, label: str, error: str) -> None:
        """A worker that TorchServe no longer lists was ended on purpose. `label` is its model's: `name_version`."""
        was_serving = any(worker_id in model.serving for model in self.models.values())
        await asyncio.sleep(_FOLLOW_SECONDS)  # the log tells before a description does
        await self.look(*(name for name in self._described if label.startswith(f"{name}_")))
        model = next((one for one in self.models.values() if worker_id in [w.id for w in one.servable.workers]), None)
        if model and not was_serving:
            model.fail(error or NO_ERROR)
        elif model:
            model.serving.discard(worker_id)
            model.servable.restarts += 1
        if (model and was_serving) or (not model and error and "__" in label):  # or a node, while its workflow loads
            say(f"[{label}] A worker " + (f"has died:\n{textwrap.indent(error, '    ')}" if error else "has ended."))
