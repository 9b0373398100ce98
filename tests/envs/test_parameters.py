"""Every parameter and option of every environment either changes something or is refused."""

import inspect
import re
import traceback

import equinox as eqx
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eqx_rl as rl

from ..helpers import KEY, assert_close, differ, slow_or_exhaustive
from ..parameters import accepted, effective, program
from .test_envs import NAMES

# Random play would take too long to reach the goal.
EASIER = {name: {"goal_position": -0.5} for name in NAMES if name.startswith("MountainCar")}


def about_to_surface(env, key):
    state, obs = env.reset(key=key)
    changes = {"sub_y": 1, "surface": False, "diver_count": 1}
    changes = {name: jnp.asarray(x, getattr(state, name).dtype) for name, x in changes.items()}
    return rl.Carry(state.replace(**changes), obs)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_gymnax_refuses_just_the_parameters_that_change_nothing(name, optimized):
    taken = accepted(lambda params: rl.GymnaxEnv(name, params=params), rl.GymnaxEnv(name).params)
    env = rl.GymnaxEnv(name, params=EASIER.get(name))
    start = about_to_surface if name == "Seaquest-MinAtar" else None
    assert taken == effective(env, steps=1200, episodes=4, start=start)


def test_a_parameter_without_effect_is_refused_however_it_got_in():
    with pytest.raises(ValueError, match=r"never reads .*`link_length_2`.*check_params=False"):
        rl.GymnaxEnv("Acrobot-v1", params={"link_length_2": 3})
    run = rl.presets.dqn(rl.GymnaxEnv("Acrobot-v1", params={"link_length_2": 1}), key=KEY)
    run = eqx.tree_at(lambda run: run.env.params["link_length_2"], run, jnp.float32(3))
    with pytest.raises(ValueError, match="`link_length_2`"):
        rl.train(run, 8)
    rl.GymnaxEnv("Acrobot-v1", params={"link_length_2": 3}, check_params=False)


OTHER_OPTIONS = {
    "action_mapping_key": jax.random.key(7),
    "desc": ("SF", "HG"),
    "goal_fixed": (2, 3),
    "map_name": "8x8",
    "pos_fixed": (2, 3),
    "reward_schedule": (2.0, -1.0, 0.5),
}


def other_options(kind):
    """For each argument of a constructor, options that give it another value."""
    for name, parameter in inspect.signature(kind).parameters.items():
        value = parameter.default
        if name in OTHER_OPTIONS:
            yield {name: OTHER_OPTIONS[name]}
        elif isinstance(value, bool):
            yield {name: not value}
        elif isinstance(value, int | float | tuple):
            yield {name: jax.tree.map(lambda x: x + 2 if isinstance(x, int) else x / 2, value)}
        else:
            assert name in ("backend", "kwargs"), f"Add `{name}` to OTHER_OPTIONS."


def assert_each_counts_or_is_refused(make, kind):
    for options in other_options(kind):
        try:
            env = make(options)
        except (NotImplementedError, TypeError, ValueError) as error:
            said = "".join(traceback.format_exception_only(error))
            assert re.search("would have no effect|not implemented|leave those options out", said)
        else:
            assert program(env) != program(make({})), options


# Seaquest's one option chooses between two equal sets of actions.
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if name != "Seaquest-MinAtar"])
def test_every_option_of_gymnax_counts_or_is_refused(name):
    kind = type(gymnax.make(name)[0])
    assert_each_counts_or_is_refused(lambda options: rl.GymnaxEnv(name, options=options), kind)


# Swimmer does not run with this JAX.
BRAX = (
    *("ant", "halfcheetah", "hopper", "humanoid", "humanoidstandup", "inverted_double_pendulum"),
    *("inverted_pendulum", "pusher", "reacher", "walker2d"),
)
# CI tries each back end on one task.
IN_CI = {
    "ant": "spring",
    "hopper": "positional",
    "inverted_pendulum": "mjx",
    "reacher": "generalized",
}
BACKENDS = "generalized", "mjx", "positional", "spring"
# These are read, but count only on an occasion that a short random play may not bring about.
WAITING = {
    "a position that feeds back, by `actuator.bias_q`": "actuator.q_id",
    "a joint with stiffness": "qpos_spring",
    "a joint at its limit": "dof.invweight dof.solver_params link.constraint_limit_stiffness "
    "dof_invweight0 jnt_margin jnt_solimp jnt_solref",
    "a solver with iterations to spare": "opt.ls_tolerance opt.tolerance",
    "a contact between unlike surfaces": "geom_solmix",
}


def test_no_task_of_brax_is_left_out():
    import brax.envs

    assert brax.envs._envs.keys() == {*BRAX, "swimmer", "fast"}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(name, x, marks=slow_or_exhaustive(IN_CI.get(name) == x))
        for name in BRAX
        for x in BACKENDS
    ],
)
def test_every_parameter_that_brax_accepts_counts(name, backend):
    system = rl.BraxEnv(name, backend=backend).system
    defaults = {
        jax.tree_util.keystr(path, simple=True, separator="."): x
        for path, x in jax.tree.leaves_with_path(system)
    }
    taken = accepted(lambda params: rl.BraxEnv(name, backend=backend, params=params), defaults)
    assert {"body_mass" if backend == "mjx" else "link.inertia.mass"} < taken
    if name == "pusher":  # Random play touches nothing, so lower the arm onto the table.
        defaults["init_q"] = jnp.asarray(defaults["init_q"]).at[1].set(0.4)
    env = rl.BraxEnv(name, backend=backend, params={path: defaults[path] for path in taken})
    idle = taken - effective(env, steps=60, episodes=2)
    assert sorted(idle - set(" ".join(WAITING.values()).split())) == []


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=slow_or_exhaustive(x in IN_CI)) for x in BRAX]
)
def test_every_option_of_brax_counts_or_is_refused(name):
    import brax.envs

    def make(options):
        return rl.BraxEnv(name, backend="spring", options=options)

    assert_each_counts_or_is_refused(make, brax.envs._envs[name])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["spring", "positional"])
def test_a_tasks_own_masses_give_its_own_physics_and_heavier_ones_move_less(backend):
    def make(**factors):
        own = rl.BraxEnv("hopper", backend=backend).system.link.inertia
        params = {f"link.inertia.{x}": factor * getattr(own, x) for x, factor in factors.items()}
        return rl.BraxEnv("hopper", backend=backend, params=params)

    @eqx.filter_jit
    def speeds(env):
        return env.step(env.reset(key=KEY)[0], jnp.ones(3), key=KEY)[1].obs[-3:]

    usual = speeds(make(mass=1, i=1))
    assert_close(usual, speeds(make()), 1e-3)
    assert differ(speeds(make(mass=10, i=1)), usual) and differ(speeds(make(mass=1, i=10)), usual)
    assert np.linalg.norm(speeds(make(mass=10, i=10))) < np.linalg.norm(usual) / 3
