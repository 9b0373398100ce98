"""Random sequences of operations on a buffer, beside a slow model of it in NumPy."""

import equinox as eqx
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from hypothesis import stateful

import eqx_rl as rl

ALPHA, BETA, EPS, BATCH, WINDOW = 0.5, 0.7, 0.01, 6, 3
ERRORS = st.sampled_from([0, 0.25, -1, 3, 1e4, np.nan, np.inf])


def item(serials):
    """Nested items of mixed dtypes, each of which tells when it was added."""
    serials = np.asarray(serials, np.int32)
    return {"serial": serials, "rest": (np.stack([serials, -serials], -1) / 2, serials % 2 == 1)}


class Model:
    """Every item ever added is known by its serial number."""

    def __init__(self, capacity, prioritized):
        self.capacity, self.prioritized = capacity, prioritized
        self.masses, self.added, self.largest, self.ignored = {}, 0, 1.0, 0

    def add(self, count):
        for _ in range(count):
            self.masses[self.added] = self.largest
            self.masses.pop(self.added - self.capacity, None)
            self.added += 1

    def update(self, serials, errors):
        new = {}
        for serial, error in zip(serials, errors):
            self.ignored += not np.isfinite(error)
            if self.prioritized and np.isfinite(error) and serial in self.masses:
                new[serial] = max(new.get(serial, 0), (abs(error) + EPS) ** ALPHA)
        self.masses |= new
        self.largest = max([self.largest, *new.values()])


def add(buffer, items):
    return buffer.add(items)


def extend(buffer, items):
    return buffer.extend(items)


def add_in_scan(buffer, items):
    return jax.lax.scan(lambda buffer, x: (buffer.add(x), None), buffer, items)[0]


def sample(buffer, key):
    return buffer.sample(BATCH, key=key, window=WINDOW)


def update(buffer, ids, errors):
    return buffer.update_priorities(ids, errors)


class Machine(stateful.RuleBasedStateMachine):
    """Drives two buffers under `vmap`, with different draws and errors, or one under `jit`."""

    def __init__(self, prioritized, capacity, num_envs, members):
        super().__init__()
        self.num_envs, self.width, self.members = num_envs, num_envs or 1, members
        if prioritized:
            settings = {"alpha": ALPHA, "beta": BETA, "eps": EPS}
            buffer = rl.PrioritizedReplayBuffer(item(0), capacity, num_envs=num_envs, **settings)
        else:
            buffer = rl.ReplayBuffer(item(0), capacity, num_envs=num_envs)
        self.buffer = buffer if members == 1 else rl.stack([buffer] * members)
        self.models = [Model(capacity, prioritized) for _ in range(members)]
        self.batches = []

    def call(self, f, *args):
        """`f` on every buffer. Each of `args` has a leading axis for them."""
        if self.members == 1:
            return jax.jit(f)(self.buffer, *jax.tree.map(lambda x: x[0], args))
        return eqx.filter_jit(eqx.filter_vmap(f))(self.buffer, *args)

    def per_member(self, tree):
        return jax.tree.map(
            lambda x: np.asarray(x)[None] if self.members == 1 else np.asarray(x), tree
        )

    def write(self, f, *steps):
        shape = steps if self.num_envs is None else (*steps, self.num_envs)
        serials = self.models[0].added + np.arange(np.prod(shape, dtype=int)).reshape(shape)
        self.buffer = self.call(f, item([serials] * self.members))
        for model in self.models:
            model.add(serials.size)

    @stateful.rule()
    def add(self):
        self.write(add)

    @stateful.rule(f=st.sampled_from([extend, add_in_scan]), overlong=st.booleans())
    def extend(self, f, overlong):
        self.write(f, 2 * self.models[0].capacity // self.width + 1 if overlong else 2)

    @stateful.precondition(lambda self: self.models[0].added)
    @stateful.rule(seed=st.integers(0, 1000))
    def sample(self, seed):
        batch = self.per_member(self.call(sample, jr.split(jr.key(seed), self.members)))
        self.batches.append(batch)
        for i, model in enumerate(self.models):
            items, mask = jax.tree.map(lambda x, i=i: x[i], (batch.items, batch.mask))
            first = items["serial"][:, 0]
            serials = first[:, None] + self.width * np.arange(WINDOW)
            np.testing.assert_array_equal(mask, serials < model.added)
            for got, expected in zip(jax.tree.leaves(items), jax.tree.leaves(item(serials))):
                np.testing.assert_array_equal(got[mask], expected[mask])
            chances = np.array([model.masses[s] for s in first]) / sum(model.masses.values())
            weights = (len(model.masses) * chances) ** -BETA
            np.testing.assert_allclose(batch.weights[i], weights / weights.max(), rtol=1e-4)

    @stateful.precondition(lambda self: self.batches)
    @stateful.rule(data=st.data(), errors=st.lists(ERRORS, min_size=2 * BATCH, max_size=2 * BATCH))
    def update(self, data, errors):
        batch = self.batches[data.draw(st.integers(0, len(self.batches) - 1))]
        errors = np.array(errors, float).reshape(2, BATCH)[: self.members]
        self.buffer = self.call(update, batch.ids, errors)
        for model, serials, own in zip(self.models, batch.items["serial"][:, :, 0], errors):
            model.update(serials.tolist(), own)

    @stateful.invariant()
    def agrees(self):
        buffer = self.per_member(self.buffer)
        for i, model in enumerate(self.models):
            assert buffer.size[i] == len(model.masses)
            if model.prioritized:
                assert buffer.num_nonfinite[i] == model.ignored
                expected = np.zeros(model.capacity)
                for serial, mass in model.masses.items():
                    expected[serial % model.capacity] = mass
                for level in buffer._tree.levels:
                    expected = np.pad(expected, (0, level[i].size - len(expected)))
                    np.testing.assert_allclose(level[i].ravel(), expected, rtol=1e-5)
                    expected = expected.reshape(level[i].shape).sum(1)


@pytest.mark.parametrize(
    ("prioritized", "capacity", "num_envs", "members"),
    [
        (True, 1, None, 1),
        (True, 7, 3, 2),
        (True, 16, 4, 1),
        (True, 17, 17, 1),
        (True, 300, 7, 2),
        (False, 5, None, 2),
        (False, 11, 2, 1),
    ],
)
def test_a_buffer_agrees_with_its_model(prioritized, capacity, num_envs, members):
    stateful.run_state_machine_as_test(
        lambda: Machine(prioritized, capacity, num_envs, members),
        settings=hypothesis.settings(max_examples=20, stateful_step_count=25),
    )


def test_results_depend_neither_on_the_order_of_ids_nor_on_matmul_precision():
    buffer = rl.PrioritizedReplayBuffer(0, 5000).extend(np.arange(300))
    batch = buffer.sample(200, key=jr.key(0))
    errors, order = jr.normal(jr.key(1), (200,)), jr.permutation(jr.key(2), 200)
    shuffled = jax.tree.map(lambda x: x[order], (batch.ids, errors))
    assert len(jnp.unique(batch.items)) < 200
    assert eqx.tree_equal(update(buffer, batch.ids, errors), update(buffer, *shuffled))
    cycle = jax.make_jaxpr(lambda b: sample(update(b.add(0), batch.ids, errors), jr.key(0)))
    assert "dot_general" not in str(cycle(buffer))
