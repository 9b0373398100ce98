"""The replay workload: add 16, sample 256 and update 256 in a full buffer, inside `scan`."""

import jax
import jax.numpy as jnp
import jax.random as jr
from harness import serve

ADD, SAMPLE = 16, 256
SHAPES = {"obs": (17,), "action": (6,), "reward": (), "next_obs": (17,), "done": ()}
EXAMPLE = {k: jnp.zeros(shape, bool if k == "done" else float) for k, shape in SHAPES.items()}


def items(count, key):
    values = jr.uniform(key, (count, 17))
    return {
        k: (values[:, : x.size]).reshape(count, *x.shape).astype(x.dtype)
        for k, x in EXAMPLE.items()
    }


def next_key(key):
    return jr.split(key)[0]


def errors_of(batch, weights):
    """Errors that depend on the weights: otherwise XLA copies flashbax's tree at each cycle."""
    return (batch["reward"] + batch["obs"][:, 1]) * weights


def ours(capacity):
    import eqx_rl as rl

    def full(key):
        steps = jax.tree.map(lambda x: x.reshape(-1, ADD, *x.shape[1:]), items(capacity, key))
        return rl.PrioritizedReplayBuffer(EXAMPLE, capacity, num_envs=ADD).extend(steps)

    def cycle(buffer, new, key):
        buffer = buffer.add(new)
        batch = buffer.sample(SAMPLE, key=key)
        buffer = buffer.update_priorities(batch.ids, errors_of(batch.items, batch.weights))
        return buffer, (batch.items, batch.weights)

    return full, cycle


def flashbax(capacity):
    import flashbax

    device = jax.default_backend()
    peer = flashbax.make_prioritised_item_buffer(
        capacity, ADD, SAMPLE, add_batches=True, device=device
    )

    def cycle(state, new, key):
        state = peer.add(state, new)
        batch = peer.sample(state, key)
        weights = (batch.probabilities.min() / batch.probabilities) ** 0.4
        state = peer.set_priorities(
            state, batch.indices, errors_of(batch.experience, weights) + 1e-6
        )
        return state, (batch.experience, weights)

    return lambda key: peer.add(peer.init(EXAMPLE), items(capacity, key)), cycle


def setup(library, capacity, cycles, members=None):
    full, cycle = {"eqx_rl": ours, "flashbax": flashbax}[library](capacity)

    def run(state, key):
        # The last batch is returned, so every part of every batch has to be gathered.
        new, keys = items(ADD, key), jr.split(key, cycles)
        last = items(SAMPLE, key), jnp.zeros(SAMPLE)
        return jax.lax.scan(lambda c, key: (cycle(c[0], new, key), None), (state, last), keys)[0]

    key = jr.key(0)
    if members:
        full, run, key = jax.vmap(full), jax.vmap(run), jr.split(key, members)
    state, run = jax.block_until_ready(jax.jit(full)(key)), jax.jit(run, donate_argnums=0)
    fresh = jax.jit(jax.vmap(next_key) if members else next_key)

    def work():
        nonlocal state, key
        key = fresh(key)
        state, _ = jax.block_until_ready(run(state, key))
        return cycles * (members or 1)

    return work


if __name__ == "__main__":
    serve(setup)
