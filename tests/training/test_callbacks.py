"""A callback costs no copy of the buffer, and may still keep the run that it is shown."""

import pickle
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.backend import _layout
from eqx_rl.runs import _engine

from ..helpers import KEY, Count, assert_same, dqn_run, keys, train
from ..host.test_gymnasium import SMALL, Counting

CAPACITY = 2**18


def population(shape):
    def make(key):
        settings = SMALL | {"hidden": (), "capacity": CAPACITY, "prioritized": False}
        return rl.presets.dqn(Count(), **settings, num_envs=2, key=key)

    runs = eqx.filter_jit(eqx.filter_vmap(make))(keys(4))
    return jax.tree.map(lambda x: x[: np.prod(shape)].reshape(shape + x.shape[1:]), runs)


def address(run):
    return run.buffer._ring._items.rows.addressable_shards[0].data.unsafe_buffer_pointer()


@pytest.fixture
def copies(monkeypatch):
    """Gains an entry whenever the buffer moves between two chunks, or is gathered on the host."""
    found, advance, to_host, last = [], _engine.Engine.advance_through, _layout.to_host, {}

    def watched_advance(self, *args):
        advance(self, *args)
        if last.setdefault(self, address(self._run)) != address(self._run):
            found.append("moved")
        last[self] = address(self._run)

    def watched_to_host(array):
        found.extend(["gathered"] * (array.size >= CAPACITY))
        return to_host(array)

    monkeypatch.setattr(_engine.Engine, "advance_through", watched_advance)
    monkeypatch.setattr(_layout, "to_host", watched_to_host)
    return found


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("shape", [(4,), (2, 2), (3,)])
def test_looking_at_the_run_copies_no_buffer(shape, donate, copies, compilations):
    def look(run, history):
        assert run.agent.gamma.shape == run.buffer.size.shape == shape
        if not kept:  # Placing the members on the devices may take one copy.
            copies.clear()
        assert (run.buffer.size == history.steps[..., -1]).all() and copies == []
        kept.append(run.agent)

    kept = []
    train(population(shape), 10, callbacks=look, evaluate=lambda x: x.steps, donate=donate)
    assert len(kept) == 5 and compilations.count("jit(advance)") <= 1
    assert donate or [int(agent.updates.max()) for agent in kept] == [0, 0, 0, 1, 2]


def test_reading_the_buffer_copies_nothing_where_the_devices_divide_the_members(copies):
    sums = []
    total = lambda run, _: sums.append(int(jnp.sum(run.buffer._ring.items.reward)))  # noqa: E731
    train(population((4,)), 6, callbacks=total)
    assert sums == [8, 16, 24] and copies == []


@pytest.mark.parametrize("shape", [(4,), (2, 2), (3,)])
def test_a_run_or_a_buffer_that_is_kept_stays_as_it_was(shape):
    def keep(run, history):
        kept.append([run, run.buffer, pickle.dumps(run), run][len(kept)])

    runs, kept = population(shape), []
    last, _ = train(runs, 8, callbacks=keep)
    expected = train(runs, 2)[0], train(runs, 4)[0].buffer, train(runs, 6)[0], last
    assert_same([*kept[:2], pickle.loads(kept[2]), kept[3]], expected)


def test_on_gymnasium_too():
    def look(run, history):
        addresses.append(address(run))
        kept.extend([run] * (history.steps.size == 3))

    addresses, kept = [], []
    run = rl.presets.dqn(Counting(), **SMALL | {"capacity": CAPACITY}, key=KEY)
    train(run, 5, callbacks=look)
    assert len(set(addresses[:3])) == len(set(addresses[3:])) == 1 < len(set(addresses))
    assert kept[0].buffer._ring.items.reward.sum() == 3


def test_a_callback_that_exits_leaves_a_checkpoint_and_the_run(tmp_path):
    checkpoints = rl.Checkpoints(tmp_path)
    with pytest.raises(SystemExit) as caught:
        train(
            dqn_run(KEY), 80, records=2, checkpoints=checkpoints, callbacks=lambda *_: sys.exit(3)
        )
    assert caught.value.code == 3 and caught.value.run.steps == 40
    assert rl.load(checkpoints.latest()).steps == 40
