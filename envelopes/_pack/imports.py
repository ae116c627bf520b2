"""Finds the user's own modules that a Python file imports, by reading it and without running it."""

from __future__ import annotations

import ast
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Import(NamedTuple):
    level: int  # its leading dots
    names: tuple[str, ...]  # the parts of a dotted name, of which the last may be something inside a module


def imports_of(source: Path) -> list[Import]:
    try:
        tree = ast.parse(source.read_bytes())
    except (SyntaxError, ValueError):
        return []  # the trial reports it, if the file is really imported
    found: set[Import] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found.update(Import(0, tuple(alias.name.split("."))) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            found.update(Import(node.level, (*package, alias.name)) for alias in node.names)
    return sorted(found)


def import_root(source: Path) -> Path:
    """The folder above the outermost package that `source` lies in. A package needs no __init__.py to be one."""
    depth = max((one.level for one in imports_of(source)), default=0)
    folders = list(source.parents)
    return next((folder for folder in folders[depth:] if not is_package(folder)), folders[-1])


def is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


def relative_modules(source: Path, imported: Import) -> Iterator[Path]:
    """The modules and packages that a relative import passes through."""
    path = source.joinpath(*[".."] * imported.level).resolve()
    for name in imported.names:
        path = path / name
        if is_package(path):
            yield path
        elif (module := path.with_name(f"{name}.py")).is_file():
            yield module


def local_module(folder: Path, name: str) -> Path | None:
    package = folder / name
    if name == "envelopes":  # a handler in this project's checkout must not freeze a copy of it
        return None
    if is_package(package):
        return package
    if (folder / f"{name}.py").is_file():
        return folder / f"{name}.py"
    # A folder with no __init__.py is imported only if nothing installed has its name.
    if package.is_dir() and any(package.rglob("*.py")):
        spec = importlib.util.find_spec(name)
        return package if spec is None or spec.origin is None else None
    return None
