from pathlib import Path

from envelopes._archive import read_archive


def unpack(path: Path, folder: Path, copies_folder: bool = False) -> Path:
    return read_archive(path).unpack(folder, copies_folder).folder
