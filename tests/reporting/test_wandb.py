"""The Weights & Biases logger, read back from the file of its offline mode."""

import json
import struct
import time

import equinox as eqx
import numpy as np
import pytest
from wandb.proto import wandb_internal_pb2

import eqx_rl as rl

from ..helpers import KEY, Count, dqn_run, keys, train


def records(folder, run=0):
    """The file is a LevelDB log: blocks of 32 KiB, in which each piece has a header of 7 bytes."""
    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda x: x.stat().st_mtime_ns)
    content, at, found = files[run].read_bytes(), 7, []
    while at + 7 <= len(content):
        size, kind = struct.unpack_from("<HB", content, at + 4)
        piece, at = content[at + 7 : at + 7 + size], at + 7 + size
        found.append(piece if kind in (1, 2) else found.pop() + piece)
        at += -at % 2**15 if -at % 2**15 < 7 else 0
    return list(map(wandb_internal_pb2.Record.FromString, found))


def values(items):
    return {x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in items}


def logged_steps(folder, run):
    return [values(x.history.item)["_step"] for x in records(folder, run) if x.HasField("history")]


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def test_each_record_is_logged_once_with_every_member_and_their_mean(tmp_path):
    first = eqx.filter_vmap(lambda key, pay: dqn_run(key, Count(reward=pay)))(
        keys(2), np.array([1.0, 2.0])
    )
    with rl.WandbLogger(mode="offline", dir=tmp_path, labels={"pay": [1, 2]}) as logger:
        runs, _ = train(first, 32, records=2, callbacks=logger)
        _, history = train(runs, 32, records=2, callbacks=logger)
        logger(None, history)
        with pytest.raises(ValueError, match="a W&B run of its own"):
            train(rl.member(first, 0), 32, records=2, callbacks=rl.WandbLogger(logger.run))
        train(first, 200, records=2, callbacks=logger)
    assert logged_steps(tmp_path, 1) == [100, 200]
    found = records(tmp_path)
    rows = [values(x.history.item) for x in found if x.HasField("history")]
    assert [row["_step"] for row in rows] == [16, 32, 48, 64]
    last = rows[-1]
    assert [last[f"{x}episode_return"] for x in ("member-0/", "member-1/", "")] == [3, 6, 4.5]
    assert last["member-1/loss"] == history.metrics["loss"][1, -1]
    assert {"pay": [1, 2]} in [values(x.config.update) for x in found if x.HasField("config")]


def test_an_offline_resume_logs_only_what_is_new(tmp_path):
    for steps in (32, 64):
        with rl.WandbLogger(mode="offline", dir=tmp_path, id="mine", resume="allow") as logger:
            settings = {"callbacks": logger, "checkpoints": rl.Checkpoints(tmp_path / "saved")}
            train(dqn_run(KEY, Count()), steps, records=steps // 16, **settings)
        time.sleep(1)  # A run's folder is named by the second.
    assert [logged_steps(tmp_path, run) for run in (0, 1)] == [[16, 32], [48, 64]]
