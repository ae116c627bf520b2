"""A workflow's spec file, read as TorchServe reads it: its nodes, their settings and their order."""

from __future__ import annotations

import graphlib
import zipfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from envelopes._archive import Archive, read_archive
from envelopes._engine.console import say
from envelopes._engine.plan import ModelPlan, plan_for
from envelopes._tensors.errors import ConfigError, quote

_DEFAULTS = {
    "min-workers": 1,
    "max-workers": 1,
    "batch-size": 1,
    "max-batch-delay": 50,
    "retry-attempts": 1,
    "timeout-ms": 10_000,
}
_MAY_BE_ZERO = ("min-workers", "max-batch-delay", "retry-attempts")


class Spec(NamedTuple):
    settings: Mapping[str, int]  # for every model that has none of its own
    models: Mapping[str, Mapping[str, Any]]
    dag: Mapping[str, list[str]]  # each node's children
    parents: Mapping[str, list[str]]  # of every node, each after its own parents


class Node(NamedTuple):
    name: str
    plan: ModelPlan
    parents: list[str]
    is_leaf: bool
    retries: int
    timeout: int  # of each try, in milliseconds


def read_spec(archive: Archive) -> Spec:
    try:
        with zipfile.ZipFile(archive.path) as zipped:
            document = yaml.safe_load(zipped.read(archive.manifest["workflow"]["specFile"]))
        if not (isinstance(document.get("models"), dict) and isinstance(document.get("dag"), dict)):
            raise ValueError("it needs the sections models and dag")
        settings = _settings(document["models"], _DEFAULTS)
        models = {
            str(name): _model(name, own, settings) for name, own in document["models"].items() if name not in settings
        }
        dag = {str(name): _children(name, children) for name, children in document["dag"].items()}
        return Spec(settings, models, dag, _parents(dag))
    except (OSError, zipfile.BadZipFile, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise ConfigError(f"{archive.path} has a faulty spec file: {' '.join(str(error).split())}") from None


def read_nodes(workflow: ModelPlan, properties: Mapping[str, str], autoscale: bool = False) -> list[Node]:
    """Each comes after its parents. A node that is not one of the models is a function in the workflow's handler."""
    archive, spec, nodes = workflow.archive, read_spec(workflow.archive), []
    has_own_store = "workflow_store" in properties and archive.path.parent == Path(properties["workflow_store"])
    store = Path(properties.get("model_store", archive.path.parent)) if has_own_store else archive.path.parent
    timeouts = {key: getattr(workflow.settings, key) for key in ("response_timeout", "startup_timeout")}
    for name, parents in spec.parents.items():
        full_name, given = f"{workflow.name}__{name}", spec.models.get(name, spec.settings)
        if name in spec.models:
            plan = _model_plan(store, full_name, given, properties, autoscale)
            plan = plan._replace(copies_folder=workflow.copies_folder)
        else:
            handler = f"{archive.handler}:{name}"
            function = archive._replace(name=full_name, version="1.0", handler=handler, manifest={"model": {}})
            plan = plan_for(function, properties, min_workers=1, max_workers=1, batch_size=1)
        if not plan.archive.manifest["model"].get("configFile"):
            plan = plan._replace(settings=plan.settings._replace(**timeouts))
        nodes.append(Node(name, plan, parents, not spec.dag.get(name), given["retry-attempts"], given["timeout-ms"]))
    for name in spec.models.keys() - spec.parents.keys():
        say(f"{archive.path}: the model {quote(name)} is not loaded, since its dag does not use it.")
    return nodes


def _model_plan(
    store: Path, name: str, given: Mapping[str, Any], properties: Mapping[str, str], autoscale: bool
) -> ModelPlan:
    """The spec decides its batches, but an archive's own number of workers wins."""
    url = PurePosixPath(given["url"])
    if "://" in given["url"] or ".." in url.parts or not (store / url.name).exists():
        raise ConfigError(f"{name} needs {quote(given['url'])}; put that archive in {store}, and give its file's name")
    archive = read_archive(store / url.name)
    if archive.is_workflow:
        raise ConfigError(f"{name} is {url.name}, but a node cannot be a workflow")
    plan = plan_for(archive, properties, name, batch_size=given["batch-size"], max_batch_delay=given["max-batch-delay"])
    if plan.settings[:2] == (archive.config.get("minWorkers"), archive.config.get("maxWorkers")):
        return plan
    most = max(given["min-workers"], given["max-workers"])
    least = max(given["min-workers"], 1) if autoscale else most
    return plan._replace(settings=plan.settings._replace(min_workers=least, max_workers=most))


def _settings(given: Mapping[str, Any], defaults: Mapping[str, int]) -> dict[str, int]:
    settings = {key: given.get(key, default) for key, default in defaults.items()}
    for key, value in settings.items():
        if type(value) is not int or value < int(key not in _MAY_BE_ZERO):
            raise ValueError(f"{key} must be a whole number from {int(key not in _MAY_BE_ZERO)}, not {quote(value)}")
    return settings


def _model(name: str, own: Any, defaults: Mapping[str, int]) -> dict[str, Any]:
    if not isinstance(own, dict) or not isinstance(own.get("url"), str):
        raise ValueError(f"{quote(name)} is neither a model with a url nor one of {', '.join(_DEFAULTS)}")
    for key in own.keys() - {"url", *_DEFAULTS}:
        say(f"{quote(key)} has no effect on the workflow's model {quote(name)}; it takes {', '.join(_DEFAULTS)}.")
    return {"url": own["url"], **_settings(own, defaults)}


def _children(name: str, children: Any) -> list[str]:
    if not isinstance(children or [], list):
        raise ValueError(f"what follows {quote(name)} must be a list")
    return [str(child) for child in children or () if child is not None and str(child).strip()]


def _parents(dag: Mapping[str, list[str]]) -> dict[str, list[str]]:
    names = dict.fromkeys(name for parent, children in dag.items() for name in (parent, *children))
    parents = {name: [parent for parent, children in dag.items() if name in children] for name in names}
    try:
        order = list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError as cycle:
        raise ValueError(f"its dag has the cycle {' -> '.join(cycle.args[1])}") from None
    if len(starts := [name for name in order if not parents[name]]) != 1:
        raise ValueError(f"its dag must start at one node, not at {quote(starts)}")
    return {name: parents[name] for name in order}
