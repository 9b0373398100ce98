"""Changes each parameter of an environment in turn, and sees whether any trajectory changes."""

import equinox as eqx
import jax
import jax.random as jr
import numpy as np

import eqx_rl as rl


def variations(value):
    """Other values, of which some are far enough out to reach a limit or a threshold."""
    value = np.asarray(value)
    if value.dtype == bool:
        return [~value]
    if value.dtype.kind in "iu":
        return [value * 2 + 1, value // 2 + (value < 2), np.ones_like(value), np.zeros_like(value)]
    uneven = np.arange(1, value.size + 1).reshape(value.shape) % 3 + 1
    return [np.nan_to_num(value, posinf=1, neginf=-1) * 0.01, value * 3 + 0.1 * uneven, -value]


def accepted(make, defaults):
    """The parameters for which `make(params)` takes a new value."""

    def is_accepted(name):
        try:
            make({name: np.asarray(variations(defaults[name])[0])})
        except ValueError as error:
            assert "would have no effect" in str(error)
            return False
        return True

    return {name for name, value in defaults.items() if np.size(value) and is_accepted(name)}


def effective(env, *, steps, episodes, start=None):
    """The names in `env.params` for which some variation changes what random play meets."""

    @jax.jit
    def play(params, key):
        changed = eqx.tree_at(lambda env: env.params, env, params)
        carry = None if start is None else start(changed, key)

        def policy(obs, key):
            return changed.action_space.sample(key=key)

        return rl.rollout(policy, changed, carry, steps=steps, key=key, remat=False)[0]

    keys, own = jr.split(jr.key(0), episodes), jax.device_get(env.params)
    usual = [jax.tree.leaves(jax.device_get(play(own, key))) for key in keys]

    def matters(name):
        for i, key in enumerate(keys):
            for value in variations(own[name]):
                other = play(own | {name: np.asarray(value, own[name].dtype)}, key)
                pairs = zip(jax.tree.leaves(other), usual[i])
                if not all(np.array_equal(a, b, equal_nan=True) for a, b in pairs):
                    return True
        return False

    return set(filter(matters, own))


def program(env):
    """The text of what a reset and a step compute, with dead code removed."""

    def play(key):
        state, obs = env.reset(key=key)
        return obs, env.step(state, env.action_space.sample(key=key), key=key)

    return jax.jit(play).lower(jr.key(0)).as_text()
