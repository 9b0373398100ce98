"""The adapters for navix and Craftax, beside the suites themselves."""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import navix
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.support._tracing import unused_inputs

from ..helpers import KEY, slow_or_exhaustive
from .test_suites import _suites_broadcast, assert_equal, episode  # noqa: F401

CLASSIC = "Craftax-Classic-Symbolic-v1"
CRAFTAX = CLASSIC, "Craftax-Classic-Pixels-v1", "Craftax-Symbolic-v1", "Craftax-Pixels-v1"


@pytest.mark.parametrize(
    "name, options, terminates",
    [
        pytest.param("Navix-DoorKey-5x5-v0", {"max_steps": 12}, False, marks=pytest.mark.slow),
        ("Navix-LavaGapS5-v0", {"observation_fn": navix.observations.symbolic_first_person}, True),
    ],
)
def test_navix_steps_as_its_own_task_does(name, options, terminates):
    env, raw = rl.NavixEnv(name, options=options), navix.make(name, **options)
    (first, made), timestep, raw_step = episode(env), jax.jit(raw.reset)(KEY), jax.jit(raw.step)
    assert_equal(first, timestep.observation)
    for action, _, step in made:
        timestep = raw_step(timestep, action)
        ends = timestep.is_termination(), timestep.is_truncation()
        assert_equal(step, (timestep.observation, timestep.reward, *ends))
    assert (step.terminated, step.truncated) == (terminates, not terminates)
    assert (env.observation_space.dtype, env.observation_space.layout) == (np.int8, "HWC")


def test_navix_keeps_pixels_as_bytes():
    env = rl.NavixEnv("Navix-Empty-5x5-v0", options={"observation_fn": navix.observations.rgb})
    _, obs = eqx.filter_eval_shape(env.reset, key=KEY)
    assert (obs.shape, obs.dtype) == (env.observation_space.shape, np.uint8)
    assert np.max(env.observation_space.high) == 255


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", sorted(navix.registry()))
def test_every_task_of_navix_passes_the_check(name):
    rl.check_env(rl.NavixEnv(name), steps=50)
    jax.clear_caches()


def test_a_name_that_is_registered_again_gives_the_new_task(monkeypatch):
    for side in 5, 6:
        monkeypatch.setitem(
            navix.registry(), "Own", navix.registry()[f"Navix-Empty-{side}x{side}-v0"]
        )
        assert rl.NavixEnv("Own").observation_space.shape == (side, side, 3)


def test_navix_names_what_is_wrong(monkeypatch):
    name = "Navix-Empty-5x5-v0"
    assert jax.tree.structure(rl.NavixEnv(name)) == jax.tree.structure(rl.NavixEnv(name))
    with pytest.raises(ValueError, match=r"Did you mean 'Navix-DoorKey-5x5-v0'"):
        rl.NavixEnv("navix-doorkey-5x5")
    with pytest.raises(TypeError, match=r"cannot be built with the options \['length'\]"):
        rl.NavixEnv(name, options={"length": 3})
    with pytest.raises(TypeError, match=r"`navix\.register_env`"):
        rl.NavixEnv(navix.make(name))
    monkeypatch.setitem(sys.modules, "navix", None)
    with pytest.raises(ImportError, match="needs the extra `navix`"):
        rl.NavixEnv(name)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=slow_or_exhaustive(x == CLASSIC)) for x in CRAFTAX]
)
def test_craftax_steps_as_its_own_game_does_and_tells_death_from_its_time_limit(name):
    games = pytest.importorskip("craftax.craftax_env")
    raw = games.make_craftax_env_from_name(name, auto_reset=False)
    params = raw.default_params.replace(max_timesteps=12)
    env = rl.CraftaxEnv(name, params={"max_timesteps": 12})
    state, obs = env.reset(key=KEY)
    their_obs, their_state = raw.reset(KEY, params)
    assert_equal(obs, their_obs)
    assert obs.shape == env.observation_space.shape
    for key in jr.split(KEY, 12):
        action, before = env.action_space.sample(key=key), state
        state, step = env.step(state, action, key=key)
        obs, their_state, reward, is_over, info = raw.step(key, their_state, action, params)
        del info["discount"]
        assert_equal(step, (obs, reward, False, is_over, info))
    assert step.truncated and "Achievements/collect_wood" in step.info
    starved = before.replace(player_health=jnp.zeros_like(before.player_health) - 5)
    _, step = env.step(starved, action, key=key)
    assert step.terminated and not step.truncated


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CRAFTAX[::2])
def test_craftax_reads_each_of_its_parameters(name):
    pytest.importorskip("craftax")
    env = rl.CraftaxEnv(name)

    def play(params):
        changed = eqx.tree_at(lambda x: x.params, env, params)
        return changed.step(changed.reset(key=KEY)[0], 0, key=KEY)

    assert not unused_inputs(play, env.params)


def test_craftax_names_what_is_wrong(monkeypatch):
    with pytest.raises(ValueError, match=r"Did you mean 'Craftax-Symbolic-v1'"):
        rl.CraftaxEnv("craftax-symbolic")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "craftax.craftax_env", None)
        with pytest.raises(ImportError, match="needs the extra `craftax`"):
            rl.CraftaxEnv(CLASSIC, options={"max_cows": 1})
    pytest.importorskip("craftax")
    with pytest.raises(ValueError, match=r"no parameter 'day_len'.*'day_length'"):
        rl.CraftaxEnv(CLASSIC, params={"day_len": 10})
    with pytest.raises(ValueError, match="`max_timesteps` must be at least 1"):
        rl.CraftaxEnv(CLASSIC, params={"max_timesteps": 0})
    with pytest.raises(TypeError, match=r"cannot be built with the options \['size'\]"):
        rl.CraftaxEnv(CLASSIC, options={"size": 3})
    both = rl.stack([rl.CraftaxEnv(CLASSIC, params={"day_length": n}) for n in (100, 200)])
    assert both.params["day_length"].tolist() == [100, 200]
