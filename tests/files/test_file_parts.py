"""Reading a part of a file, and the user's notes in it."""

import equinox as eqx
import jax
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.files import _tensors

from ..helpers import KEY, ROOT, assert_same, dqn_run, keys, train


def test_the_agent_comes_out_of_a_checkpoint_and_no_buffer_is_read(tmp_path, monkeypatch):
    checkpoints, names, read = rl.Checkpoints(tmp_path), [], _tensors.Reader.read
    runs, _ = train(eqx.filter_vmap(dqn_run)(keys(2)), 32, checkpoints=checkpoints)
    monkeypatch.setattr(_tensors.Reader, "read", lambda *x: names.append(x[1]) or read(*x))
    like, path = eqx.filter_eval_shape(dqn_run, KEY, capacity=50), checkpoints.latest()
    assert_same(rl.load(path, runs.agent, part="agent"), runs.agent)
    assert_same(rl.load(path, like.agent, part="agent", member=1), rl.member(runs.agent, 1))
    assert names and all(name.startswith("agent.") for name in names)
    with pytest.raises(ValueError, match="pass `member=`"):
        rl.load(path, like.agent, part="agent")
    with pytest.raises(ValueError, match=r"no part 'age'.*'agent', .*'buffer'"):
        rl.load(path, like.agent, part="age")
    with pytest.raises(ValueError, match="part='agent'"):
        rl.load(path, runs.agent)


def test_a_path_of_keys_is_a_part(tmp_path):
    rl.save(tmp_path / "file", {"a": {"b": [np.ones(2), 3]}, "ab": 4})
    assert rl.load(tmp_path / "file", 0, part="a.b.1") == 3
    assert rl.load(tmp_path / "file", {"b": [np.zeros(2), 0]}, part="a")["b"][0].tolist() == [1, 1]


def test_notes_are_read_without_a_like(tmp_path):
    path, notes = tmp_path / "file", {"commit": "=é\n", "sizes": [64, 64], "more": {"best": None}}
    rl.save(path, np.ones(2), metadata=notes | {"score": jax.numpy.float32(0.5), "data": ROOT})
    assert rl.load_metadata(path) == notes | {"score": 0.5, "data": str(ROOT)}
    assert rl.load(path, np.zeros(2)).tolist() == [1, 1]
    (cycle := []).append(cycle)
    for bad, message in [
        ({"f": [len]}, r"metadata\['f'\]\[0\]"),
        ({"a": {1: 2}}, "keys are text"),
        ({"a": cycle}, "32 levels"),
        ({"a": np.zeros(2_000_000)}, "1,000,000"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            rl.save(path, 0, metadata=bad)
    assert rl.load_metadata(path)["score"] == 0.5
    rl.save(path, 0)
    assert rl.load_metadata(path) == {}
