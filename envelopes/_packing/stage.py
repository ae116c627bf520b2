"""The folder that becomes an archive."""

from __future__ import annotations

import ast
import filecmp
import glob
import importlib.util
import shutil
from collections.abc import Iterator
from pathlib import Path

from envelopes._packing.errors import PackError
from envelopes._schema.schema import ARCHIVE_FILE
from envelopes.packed import _RECIPE_FILE

CONFIG_FILE = "model-config.yaml"
HANDLER_FILE = "envelopes_handler.py"
_OWN_FILES = {CONFIG_FILE: "--config-file", HANDLER_FILE: "", ARCHIVE_FILE: "", _RECIPE_FILE: "", "MAR-INF": ""}


class Stage:
    def __init__(self, folder: Path, store: Path) -> None:
        self.folder = folder
        self._store = store.resolve()
        self.modules: list[str] = []  # those that came along because they are imported

    def add(self, source: Path, name: str | None = None) -> None:
        """Copies a file or a folder. Hidden entries of a folder stay behind, as do the store and the stage."""
        name = name or source.name
        target = self.folder / name
        if name in _OWN_FILES:
            advice = f"give it with {_OWN_FILES[name]}" if _OWN_FILES[name] else "rename it"
            raise PackError(f"{source} has the name of a file that pack writes; {advice}")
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

    def add_code(self, source: Path, name: str | None = None) -> None:
        """Copies a Python file, and the modules and packages beside it that it imports, directly or not."""
        self.add(source, name)
        # A file in a package may also import that package by its full name.
        root = next(folder for folder in source.resolve().parents if not (folder / "__init__.py").exists())
        unread = [source]
        while unread:
            for module in sorted(set(_imported_names(unread.pop()))):
                found = _local_module(source.parent, module) or _local_module(root, module)
                if found and found != source and found.name not in self.modules:
                    self.modules.append(found.name)
                    self.add(found)
                    unread += sorted(found.rglob("*.py")) if found.is_dir() else [found]

    def _children(self, folder: Path) -> list[Path]:
        return [
            child
            for child in sorted(folder.iterdir())
            if not child.name.startswith((".", "__pycache__", "__MACOSX"))
            and child.suffix != ".mar"
            and child.resolve() not in (self._store, self.folder.parent.resolve())
        ]


def _imported_names(source: Path) -> Iterator[str]:
    try:
        tree = ast.parse(source.read_bytes())
    except (SyntaxError, ValueError):
        return  # the trial reports it, if the file is really imported
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _local_module(folder: Path, name: str) -> Path | None:
    package = folder / name
    if name == "envelopes":  # a handler in this project's checkout must not freeze a copy of it
        return None
    if (package / "__init__.py").is_file():
        return package
    if (folder / f"{name}.py").is_file():
        return folder / f"{name}.py"
    # A folder with no __init__.py is imported only if nothing installed has its name.
    if package.is_dir() and any(package.rglob("*.py")):
        spec = importlib.util.find_spec(name)
        return package if spec is None or spec.origin is None else None
    return None
