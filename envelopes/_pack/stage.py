"""The folder that becomes an archive, with the user's own modules that its code imports, found without running it."""

from __future__ import annotations

import ast
import filecmp
import glob
import importlib.util
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from envelopes._pack.errors import PackError
from envelopes._schema.schema import ARCHIVE_FILE
from envelopes.packed import _RECIPE_FILE

CONFIG_FILE = "model-config.yaml"
HANDLER_FILE = "envelopes_handler.py"
MODEL_CLASS_FILE = "envelopes_model.py"
GRAPH_FILE, GRAPH_DATA_FILE = "envelopes-graph.onnx", "envelopes-graph.data"
_OWN_FILES = {
    **dict.fromkeys((HANDLER_FILE, MODEL_CLASS_FILE, ARCHIVE_FILE, _RECIPE_FILE, "MAR-INF"), "rename it"),
    **dict.fromkeys((GRAPH_FILE, GRAPH_DATA_FILE), "rename it"),
    CONFIG_FILE: "give it with --config-file",
}


class Stage:
    def __init__(self, folder: Path, store: Path, paths_read: set[Path]) -> None:
        """`paths_read` collects the files and folders that are read."""
        self.folder = folder
        self._paths_read = paths_read
        self._store = store.resolve()
        self.modules: list[str] = []  # those that came along because they are imported

    def add(self, source: Path, name: str | None = None) -> None:
        """Copies a file or a folder. Hidden entries of a folder stay behind, as do the store and the stage."""
        name = name or source.name
        target = self.folder / name
        if name in _OWN_FILES:
            raise PackError(f"{source} has the name of a file that pack writes; {_OWN_FILES[name]}")
        self._paths_read.add(source)
        if source.is_dir():
            for child in self._children(source):
                self.add(child, f"{name}/{child.name}")
        elif not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
        elif not filecmp.cmp(source, target, shallow=False):
            raise PackError(f"the archive would hold two different files named {name}; rename {source}")

    def add_extra(self, argument: str) -> None:
        """As the archiver reads it: paths or patterns between commas, a folder standing for its content."""
        for part in [argument] if Path(argument).expanduser().exists() else filter(None, argument.split(",")):
            path = Path(part.strip()).expanduser()
            matches = [path] if path.exists() else [Path(match) for match in sorted(glob.glob(str(path)))]
            if not matches:
                raise PackError(f"--extra-files: there is no file {path}")
            for match in matches:
                for source in self._children(match) if match.is_dir() else [match]:
                    if source.name != CONFIG_FILE or not match.is_dir():
                        self.add(source)

    def add_code(self, source: Path) -> str:
        """Copies a Python file and the user's modules that it imports, directly or not. Gives its name as a module.

        A file goes to the top of the archive, as TorchServe's archiver would put it, unless it imports relatively.
        Then it keeps its place in its package.
        """
        source = source.parent.resolve() / source.name
        root = import_root(source)
        is_in_package = any(one.level for one in imports_of(source))
        top = root if is_in_package else source.parent
        name = _name_in_archive(source, top)
        self.add(source, name)
        unread, seen = [source], {source}

        def follow(found: Path, folder: Path) -> None:
            if not any(path in seen for path in (found, *found.parents)):
                seen.add(found)
                self.modules.append(_name_in_archive(found, folder))
                self.add(found, self.modules[-1])
                unread.extend(sorted(found.rglob("*.py")) if found.is_dir() else [found])

        if is_in_package:
            for package in reversed(source.parents):
                if root in package.parents and is_package(package):
                    follow(package, root)
        while unread:
            file = unread.pop()
            for imported in imports_of(file):
                if imported.level:
                    for found in relative_modules(file, imported):
                        if top in found.parents:
                            follow(found, top)
                elif module := local_module(top, imported.names[0]):
                    follow(module, top)
                elif module := local_module(root, imported.names[0]):  # its own package, by its full name
                    follow(module, root)
        return name.removesuffix(".py").replace("/", ".")

    def _children(self, folder: Path) -> list[Path]:
        self._paths_read.add(folder)
        return [
            child
            for child in sorted(folder.iterdir())
            if not child.name.startswith((".", "__pycache__", "__MACOSX"))
            and child.suffix != ".mar"
            and child.resolve() not in (self._store, self.folder.parent.resolve())
        ]


def _name_in_archive(code: Path, top: Path) -> str:
    """Python cannot import a file or folder that has a dot in its name, as a project's folder may."""
    is_file = code.is_file()
    first, *rest = (code.with_suffix("") if is_file else code).relative_to(top).parts
    return "/".join([first.replace(".", "_"), *rest]) + ".py" * is_file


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
