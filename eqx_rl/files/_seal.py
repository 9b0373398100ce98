"""The notes and the checksum at the end of an exported policy.

They are entries of ONNX's metadata, as protobuf encodes them, so that they are part of such a
model. A reader of StableHLO's flatbuffer never looks past its end.
"""

import hashlib
import json
from pathlib import Path

import numpy as np

from ._tensors import Json

PROGRAM_NAME = "eqx_rl_sealed_policy"
"""Within the program, it tells a file that has lost its seal from one that never had any."""

_NOTES = b"eqx_rl.notes"
_CHECKSUM = b"eqx_rl.sha256"


def sealed(program: bytes, notes: Json) -> bytes:
    content = program + _entry(_NOTES, json.dumps(notes).encode())
    return content + _checksum(content)


def read_notes(content: bytes, path: Path) -> Json:
    """The notes of a file whose bytes are as they were written; `None` if it has no seal."""
    if PROGRAM_NAME.encode() not in content and _CHECKSUM not in content:
        return None
    length = len(_checksum(b""))
    body = content[:-length]
    if content[-length:] != _checksum(body):
        raise ValueError(
            f"{path} is damaged, or has been changed since `rl.export` wrote it: it fails its "
            "checksum. Use another copy, or export the agent again."
        )
    try:
        entry = body.rpartition(_NOTES)[2]
        start = (
            next(i for i, byte in enumerate(entry) if i and byte < 0x80) + 1
        )  # After its length.
        notes = json.loads(entry[start:])
        statistics = {
            name: {
                field: np.array(moments[field], np.float32) for field in ("mean", "var", "count")
            }
            for name, moments in dict(notes["env_statistics"]).items()
        }
        checked = {"jax": str(notes["jax"]), "integer_keys": list(notes["integer_keys"])}
        return checked | {"env_statistics": statistics}
    except (LookupError, RecursionError, StopIteration, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its notes are malformed. Export it again.") from error


def _checksum(content: bytes) -> bytes:
    return _entry(_CHECKSUM, hashlib.sha256(content).hexdigest().encode())


def _entry(key: bytes, value: bytes) -> bytes:
    return _field(14, _field(1, key) + _field(2, value))


def _field(number: int, payload: bytes) -> bytes:
    encoded = [number << 3 | 2]
    length = len(payload)
    while length >= 0x80:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length]) + payload
