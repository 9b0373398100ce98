"""The replay workload inside `scan`: in eqx_rl, in flashbax, and as bare writes and gathers."""

import jax
import jax.numpy as jnp
import jax.random as jr
from common.loops import repeating
from common.serving import serve
from common.sizes import REPLAY

EXAMPLE = {
    k: jnp.zeros(shape, bool if k == "done" else float) for k, shape in REPLAY.shapes.items()
}


def items(count, key):
    values = jr.uniform(key, (count, 17))
    return {
        k: (values[:, : x.size]).reshape(count, *x.shape).astype(x.dtype)
        for k, x in EXAMPLE.items()
    }


def errors_of(batch, weights):
    """Errors that depend on the weights: otherwise XLA copies flashbax's tree at each cycle."""
    return (batch["reward"] + batch["obs"][:, 1]) * weights


def ours(capacity):
    import eqx_rl as rl

    def full(stored):
        steps = jax.tree.map(lambda x: x.reshape(-1, REPLAY.add, *x.shape[1:]), stored)
        return rl.PrioritizedReplayBuffer(EXAMPLE, capacity, num_envs=REPLAY.add).extend(steps)

    def cycle(buffer, new, key):
        buffer = buffer.add(new)
        batch = buffer.sample(REPLAY.batch, key=key)
        buffer = buffer.update_priorities(batch.ids, errors_of(batch.items, batch.weights))
        return buffer, (batch.items, batch.weights)

    return full, cycle


def flashbax(capacity):
    import flashbax

    peer = flashbax.make_prioritised_item_buffer(
        capacity, REPLAY.add, REPLAY.batch, add_batches=True, device=jax.default_backend()
    )

    def cycle(state, new, key):
        state = peer.add(state, new)
        batch = peer.sample(state, key)
        weights = (batch.probabilities.min() / batch.probabilities) ** 0.4
        state = peer.set_priorities(
            state, batch.indices, errors_of(batch.experience, weights) + 1e-6
        )
        return state, (batch.experience, weights)

    return lambda stored: peer.add(peer.init(EXAMPLE), stored), cycle


def bare(capacity):
    """The items alone, with no priorities, and with slots from a hash of the key."""

    def cycle(state, new, key):
        stored, cursor = state
        stored = jax.tree.map(
            lambda x, y: jax.lax.dynamic_update_slice_in_dim(x, y, cursor, 0), stored, new
        )
        counts = jr.key_data(key)[0] + jnp.arange(REPLAY.batch, dtype=jnp.uint32)
        slots = counts * jnp.uint32(2_654_435_761) % capacity
        batch = jax.tree.map(lambda x: x.at[slots].get(mode="promise_in_bounds"), stored)
        return (stored, (cursor + REPLAY.add) % capacity), (batch, jnp.ones(REPLAY.batch))

    return lambda stored: (stored, jnp.int32(0)), cycle


def setup(library, capacity=REPLAY.capacity, members=None):
    full, cycle = {"eqx_rl": ours, "flashbax": flashbax, "bare": bare}[library](capacity)
    cycles = 2_500 // (members or 1)

    def begin(key):
        # The last batch stays in the state, so every part of every batch has to be gathered.
        last = items(REPLAY.batch, key), jnp.zeros(REPLAY.batch)
        return (full(items(capacity, key)), last), key

    def advance(state):
        carry, key = state
        new, keys = items(REPLAY.add, key), jr.split(key, cycles + 1)
        carry, _ = jax.lax.scan(lambda c, key: (cycle(c[0], new, key), None), carry, keys[1:])
        return carry, keys[0]

    key = jr.key(0)
    if members:
        begin, advance, key = jax.vmap(begin), jax.vmap(advance), jr.split(key, members)
    state = jax.block_until_ready(jax.jit(begin)(key))
    return repeating(jax.jit(advance, donate_argnums=0), state, cycles * (members or 1))


if __name__ == "__main__":
    serve(setup)
