"""Safetensors files with checksums, streamed so that no array has to exist twice.

The safetensors library only validates a file's layout. It copies what it reads, and needs all that
it writes in memory at once, so this module reads and writes the bytes itself.
"""

import contextlib
import functools
import io
import json
import math
import os
import secrets
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, final

import numpy as np
import safetensors

FORMAT = "eqx_rl"
VERSION = 3
RELEASE = "0.2.0"  # The package's version, which the build reads from here.
UNFINISHED = ".unfinished"
_BLOCK = 2**20  # The bytes under one checksum, which is 8 hexadecimal digits.
_ALIGNMENT = 64  # A CPU device can read memory in place if it is aligned to this.
_MAX_HEADER = 100_000_000  # The limit of safetensors.
_to_json = functools.partial(json.dumps, separators=(",", ":"))

Json: TypeAlias = Any  # Parsed JSON, whose structure is checked as it is read.


class DamagedFileError(ValueError):
    """The bytes of a file are not those that `save` wrote."""


class Tensor(NamedTuple):
    """The shape and dtype of an array as it is stored."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def dtype_code(name: str, dtype: np.dtype) -> str:
    try:
        return safetensors.TensorSpec(dtype=dtype.name, shape=[], data_ptr=0, data_len=0).dtype
    except safetensors.SafetensorError:
        raise TypeError(
            f"`{name}` has dtype {dtype}, which safetensors cannot hold: cast it, or leave it out."
        ) from None


@contextlib.contextmanager
def _atomic_file(path: Path) -> Iterator[io.BufferedIOBase]:
    """Opens a temporary file, which replaces `path` only once it is complete and on disk."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name[:64]}.{secrets.token_hex(4)}{UNFINISHED}")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Windows and some file systems cannot sync a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_atomically(path: Path, content: bytes) -> None:
    with _atomic_file(path) as file:
        file.write(content)


def write(
    path: Path, tensors: dict[str, Tensor], contents: Iterable[list[np.ndarray]], tree: Json
) -> None:
    """Writes `tensors`, whose `contents` come one by one as consecutive pieces.

    `tree` is the description that goes with them, as anything that JSON can hold.
    """
    checksums = {name: "0" * 8 * -(-tensor.nbytes // _BLOCK) for name, tensor in tensors.items()}
    with _atomic_file(path) as file, ThreadPoolExecutor(1) as pool:
        file.write(_header(tensors, tree, checksums))
        for name, pieces in zip(tensors, contents, strict=True):
            views = [_bytes_of(piece) for piece in pieces]
            pending = pool.submit(_checksums, views)
            file.writelines(views)
            checksums[name] = pending.result()
        file.seek(0)
        file.write(_header(tensors, tree, checksums))


def _bytes_of(array: np.ndarray) -> memoryview:
    array = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
    return array.reshape(-1).view(np.uint8).data


def _checksums(views: list[memoryview]) -> str:
    """Returns the CRC-32 of each block of the concatenated views."""
    checksums = []
    room = 0
    for view in views:
        while len(view):
            if not room:
                checksums.append(0)
                room = _BLOCK
            part = view[:room]
            view = view[room:]
            checksums[-1] = zlib.crc32(part, checksums[-1])
            room = room - len(part)
    return "".join(f"{crc:08x}" for crc in checksums)


def _text_checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def _header(tensors: dict[str, Tensor], tree: Json, checksums: dict[str, str]) -> bytes:
    text = _to_json(tree)
    metadata = {"format": FORMAT, "version": str(VERSION), "tree": text}
    metadata |= {"tree_crc32": _text_checksum(text), "crc32": _to_json(checksums)}
    header: Json = {"__metadata__": metadata}
    start = 0
    for name, tensor in tensors.items():
        span = [start, start + tensor.nbytes]
        start = start + tensor.nbytes
        code = dtype_code(name, tensor.dtype)
        header[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": span}
    encoded = _to_json(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    return len(encoded).to_bytes(8, "little") + encoded


@final
class Reader:
    """An open file whose header has been checked. Data is checked as it is read.

    Attributes:
        tree: The description that was written with the tensors.
        version: The version of the file's format.
    """

    def __init__(self, path: Path, file: io.BufferedIOBase):
        self.path = path
        self._file = file
        size = os.fstat(file.fileno()).st_size
        self._entries = self._read_header(size)
        self._data_start = file.tell()
        metadata = self._entries.pop("__metadata__", None)
        self.version = self._read_version(metadata)
        try:
            self._check_length(size)
            with safetensors.safe_open(path, "numpy", backend="pread"):
                pass
            if _text_checksum(metadata["tree"]) != metadata["tree_crc32"]:
                raise self.corrupted("its header fails its checksum")
            self.tree = self._parse(metadata["tree"])
            self._crcs = self._parse(metadata["crc32"])
        except (AttributeError, LookupError, TypeError) as error:
            raise self.corrupted("its header is malformed") from error
        except safetensors.SafetensorError as error:
            raise self.corrupted(f"safetensors reports {str(error)!r}") from error

    def _damaged(self, state: str) -> DamagedFileError:
        return DamagedFileError(f"{self.path} {state}. Use another copy, or an earlier checkpoint.")

    def corrupted(self, cause: str) -> DamagedFileError:
        return self._damaged(f"is corrupted: {cause}")

    def _read_header(self, size: int) -> dict[str, Json]:
        length = int.from_bytes(self._file.read(8), "little")
        opening = self._file.read(1)
        if length > _MAX_HEADER or opening not in (b"", b"{"):
            raise DamagedFileError(
                f"{self.path} is not a safetensors file, so `rl.save` did not write it, or its "
                "start is corrupted. Open it with the program that wrote it."
            )
        if size < 9 or size < 8 + length:
            raise self._damaged(f"is cut short: its {size:,} bytes end within the header")
        self._file.seek(8)
        return self._parse(self._file.read(length))

    def _parse(self, text: str | bytes) -> dict[str, Json]:
        try:
            parsed = json.loads(text)
        except ValueError as error:
            raise self.corrupted("its header is not JSON") from error
        except RecursionError:
            raise self.corrupted("its header is nested far deeper than the format's") from None
        if not isinstance(parsed, dict):
            raise self.corrupted("its header is malformed")
        return parsed

    def _read_version(self, metadata: Json) -> int:
        if not isinstance(metadata, dict) or metadata.get("format") != FORMAT:
            raise DamagedFileError(
                f"{self.path} is a safetensors file that `rl.save` did not write. Read its arrays "
                "with `safetensors.numpy.load_file`."
            )
        version = str(metadata.get("version"))
        if not version.isdecimal() or len(version) > 9 or int(version) < 1:
            raise self.corrupted(f"its format version is {version[:20]!r}")
        if int(version) > VERSION:
            raise ValueError(
                f"{self.path} has format version {version}, from a newer eqx_rl than this one, "
                f"which reads up to version {VERSION}. Upgrade eqx_rl."
            )
        return int(version)

    def _check_length(self, size: int) -> None:
        ends = {name: self._data_start + x["data_offsets"][1] for name, x in self._entries.items()}
        if missing := [name for name, end in ends.items() if end > size]:
            raise self._damaged(
                f"is cut short: it has {size:,} of {max(ends.values()):,} bytes, and lacks data "
                f"from `{min(missing, key=ends.__getitem__)}` on"
            )

    def read(self, name: str, tensor: Tensor, start: int, stop: int) -> np.ndarray:
        """Reads and verifies the items from `start` to `stop` of a flattened tensor."""
        offset = self.offset(name, tensor)
        low = start * tensor.dtype.itemsize
        high = stop * tensor.dtype.itemsize
        first = low // _BLOCK * _BLOCK
        nbytes = min(-(-high // _BLOCK) * _BLOCK, tensor.nbytes) - first
        memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
        data = memory[-memory.ctypes.data % _ALIGNMENT :][:nbytes]
        blocks = [data[i : i + _BLOCK].data for i in range(0, len(data), _BLOCK)]
        self._file.seek(offset + first)
        if len(blocks) > 1:
            with ThreadPoolExecutor(1) as pool:
                pending = [pool.submit(_checksums, [self._read_into(name, x)]) for x in blocks]
            checksums = "".join(future.result() for future in pending)
        else:
            checksums = _checksums([self._read_into(name, block) for block in blocks])
        if not self._crcs[name].startswith(checksums, 8 * first // _BLOCK):
            raise self.corrupted(f"`{name}` fails its checksum")
        return data[low - first : high - first].view(tensor.dtype)

    def offset(self, name: str, tensor: Tensor) -> int:
        """Returns a tensor's offset in the file, after checking its shape and dtype."""
        entry = self._entries.get(name, {})
        stored = entry.get("dtype"), entry.get("shape"), type(self._crcs.get(name))
        if stored != (dtype_code(name, tensor.dtype), list(tensor.shape), str):
            raise self.corrupted(f"its header contradicts itself on `{name}`")
        return self._data_start + entry["data_offsets"][0]

    def matches(self, name: str, pieces: list[np.ndarray]) -> bool:
        """Whether a tensor has the checksums of these consecutive pieces."""
        return self._crcs.get(name) == _checksums([_bytes_of(piece) for piece in pieces])

    def _read_into(self, name: str, block: memoryview) -> memoryview:
        if self._file.readinto(block) != len(block):
            raise self._damaged(f"is cut short within `{name}`")
        return block
