"""NumPy's `.npy` and `.npz` files, read without evaluating a header or unpickling an element."""

from __future__ import annotations

import io
import math
import re
import zipfile
import zlib
from collections.abc import Mapping

import numpy as np

from envelopes._tensors.datatypes import DATATYPES, DTYPES, MAX_RANK, Array, Misfit
from envelopes._tensors.errors import LimitError, NotAcceptable, RequestError, quote
from envelopes._tensors.limits import check_empty_shapes, check_input_count, check_row_count
from envelopes._tensors.raw import Buffer, read_raw
from envelopes._tensors.settings import Settings
from envelopes._tensors.tensor import NO_PARAMETERS, Tensor, trusted_tensor

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGIC = b"PK\x03\x04"

_MAX_HEADER_BYTES = 10_000  # numpy's own bound
_DESCR = re.compile(rb"""['"]descr['"]\s*:\s*['"]([<>|=]?[biufSU]\d{1,8})['"]""")
_ORDER = re.compile(rb"""['"]fortran_order['"]\s*:\s*(True|False)""")
_SHAPE = re.compile(rb"""['"]shape['"]\s*:\s*\(([\d\s,L]*)\)""")
_ZIP_FAULTS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    NotImplementedError,
    RuntimeError,
    OSError,
    OverflowError,
    ValueError,
)
_ZIP_ENTRY_MAGIC = b"PK\x01\x02"


def read_npy(name: str, body: Buffer, limits: Settings) -> Tensor:
    """A view of `body`, unless it is big-endian or text."""
    try:
        dtype, order, shape, data = _split(memoryview(body))
        count = math.prod(shape)
        if not count:
            check_empty_shapes({name: shape}, limits)
        if count * dtype.itemsize != len(data) or not dtype.itemsize:
            raise Misfit(f"its header describes {quote(list(shape))} of {dtype}, but {len(data):,} bytes follow")
        if dtype.kind in "SU":
            check_row_count(count, limits)
        if dtype.kind == "U" and count and np.frombuffer(data, dtype.str[0] + "u4").max() > 0x10FFFF:
            raise Misfit("its text is not Unicode")
        flat = read_raw(data, "BOOL", count) if dtype.kind == "b" else np.frombuffer(data, dtype)
        array = Tensor(name, flat.reshape(shape, order="F" if order == b"True" else "C")).numpy()
    except (Misfit, TypeError, UnicodeError) as problem:
        raise RequestError(f"input {quote(name)} is not a usable npy file: {problem}") from None
    return trusted_tensor(name, array, DATATYPES[array.dtype], NO_PARAMETERS, dtype.kind == "U")


def read_npz(body: bytes | bytearray, limits: Settings) -> dict[str, Tensor]:
    # zipfile builds an object for every entry before it can be asked how many there are.
    check_input_count(body.count(_ZIP_ENTRY_MAGIC) - len(body) // (1 << 12), limits)
    try:
        with zipfile.ZipFile(io.BytesIO(body)) as archive:
            members = archive.infolist()
            check_input_count(len(members), limits)
            if sum(member.file_size for member in members) > limits.max_request_bytes:
                raise LimitError(
                    "the npz file's decompressed size in bytes", "max_request_bytes", limits.max_request_bytes
                )
            files = {member.filename.removesuffix(".npy"): _extracted(archive, member) for member in members}
    except RequestError:
        raise
    except _ZIP_FAULTS as error:
        raise RequestError(f"the body is not a usable npz file: {quote(str(error))}") from None
    if not files or len(files) < len(members):
        raise RequestError("an npz file must hold one or more arrays, each with a name of its own")
    return {name: read_npy(name, data, limits) for name, data in files.items()}


def write_npy(tensor: Tensor) -> bytes:
    file = io.BytesIO()
    np.lib.format.write_array(file, storable(tensor), allow_pickle=False)
    return file.getvalue()


def write_npz(tensors: Mapping[str, Tensor]) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, tensor in tensors.items():
            if not name.isprintable() or len(name) > _MAX_HEADER_BYTES:
                raise NotAcceptable(f"{quote(name)} cannot be the name of a file in it")
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), write_npy(tensor))  # no timestamp, so replies repeat
    return file.getvalue()


def _split(body: memoryview) -> tuple[np.dtype[np.generic], bytes, tuple[int, ...], memoryview]:
    if body[: len(ZIP_MAGIC)] == ZIP_MAGIC:
        raise Misfit("it is a zip file, as torch.save and numpy.savez write; send what numpy.save writes")
    if body[: len(NPY_MAGIC)] != NPY_MAGIC or len(body) < 12 or body[6] not in (1, 2, 3):
        raise Misfit("it does not start as the files of numpy.save do")
    start = 10 if body[6] == 1 else 12
    length = int.from_bytes(body[8:start], "little")
    if length > _MAX_HEADER_BYTES or start + length > len(body):
        raise Misfit("its header is cut short or too long")
    header = bytes(body[start : start + length])
    descr, order, sizes = _DESCR.search(header), _ORDER.search(header), _SHAPE.search(header)
    if not descr:
        raise Misfit("it must hold numbers, booleans or strings; objects, which are pickled, and records are refused")
    shape = re.findall(rb"\d+", sizes[1]) if sizes else []
    if not order or not sizes or len(shape) > MAX_RANK or any(len(size) > 19 for size in shape):
        raise Misfit(f"its header lacks fortran_order or a shape of at most {MAX_RANK} dimensions")
    return np.dtype(descr[1].decode()), order[1], tuple(map(int, shape)), body[start + length :]


def _extracted(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytearray:
    # zipfile bounds each read for these two methods only; bzip2 or LZMA would inflate a bomb whole.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise NotImplementedError("only stored and deflated entries are read")
    data = bytearray()
    with archive.open(member) as file:
        while piece := file.read(1 << 20):
            data += piece
    return data


def storable(tensor: Tensor) -> Array:
    array = tensor.numpy()
    if tensor.datatype not in DTYPES:
        raise NotAcceptable(f"output {quote(tensor.name)} is {tensor.datatype}, which npy cannot hold")
    if tensor.datatype == "BF16":
        return array.astype(np.float32)
    if tensor.datatype != "BYTES":
        return array
    elements = array.ravel().tolist()
    lengths = list(map(len, elements))
    if any(element.endswith(b"\0") for element in elements):
        raise NotAcceptable(f"output {quote(tensor.name)} has bytes that end in zero, which npy would drop")
    if max(lengths, default=0) * len(lengths) > 64 * sum(lengths) + (1 << 20):
        raise NotAcceptable(
            f"output {quote(tensor.name)} has strings too uneven for npy, which pads all to the longest"
        )
    try:
        return np.array([element.decode() for element in elements], str).reshape(array.shape)
    except UnicodeDecodeError:
        return np.array(elements, bytes).reshape(array.shape)
