"""Exported policies give the agent's greedy actions, in a process without eqx_rl."""

import pickle

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import onnx
import pytest

import eqx_rl as rl
from eqx_rl.core._spaces import sample
from eqx_rl.files._greedy import plain
from eqx_rl.files._seal import sealed

from ..helpers import KEY, ROOT, Aim, Count, assert_close, keys, run_code
from ..test_contract import PRESETS, RECURRENT, make

FORMATS = "stablehlo", "onnx"
FOREIGN = """
    import pickle, sys
    from pathlib import Path
    import jax, numpy as np, onnxruntime

    def stablehlo(path):
        exported = jax.export.deserialize(bytearray(path.read_bytes()))
        def step(obs, memory):
            if len(exported.in_tree.children()[0].children()) == 1:
                return exported.call(obs), None
            shapes = exported.in_avals[len(jax.tree.leaves(obs)):]
            size = len(jax.tree.leaves(obs)[0])
            first = tuple(np.zeros((size, *x.shape[1:]), x.dtype) for x in shapes)
            return exported.call(obs, memory or first)
        return step

    def onnx(path):
        session = onnxruntime.InferenceSession(path)
        def step(obs, memory):
            obs, inputs = jax.tree.leaves(obs), session.get_inputs()
            dtypes = {"tensor(float)": np.float32, "tensor(int32)": np.int32, "tensor(bool)": bool}
            size, names = len(obs[0]), [x.name for x in inputs]
            first = [np.zeros((size, *x.shape[1:]), dtypes[x.type]) for x in inputs[len(obs):]]
            outputs = session.run(None, dict(zip(names, obs + (memory := memory or first))))
            return outputs[:len(outputs) - len(memory)], outputs[len(outputs) - len(memory):]
        return step

    for case in Path(FOLDER).glob("*.pickle"):
        for load in stablehlo, onnx:
            step = load(case.with_suffix("." + load.__name__))
            for size in 1, 7:
                memory = None
                for obs, expected in pickle.loads(case.read_bytes()):
                    action, memory = step(jax.tree.map(lambda x: x[:size], obs), memory)
                    how = {"err_msg": f"{case} {load}", "strict": True}
                    for x, y in zip(*map(jax.tree.leaves, (action, expected)), strict=True):
                        np.testing.assert_allclose(x, y[:size], 0, 1e-5, **how)
        print(case.stem)
    assert "eqx_rl" not in sys.modules
"""


@eqx.filter_jit
def disturbed(agent):
    """Other weights and statistics than at the start, when many outputs are near 0."""
    leaves, structure = jax.tree.flatten(agent)
    noise = lambda x: jnp.sin(1.7 * jnp.arange(1, 1 + x.size)).reshape(x.shape)  # noqa: E731
    return structure.unflatten(
        x + 0.3 * noise(x) ** 2 * jnp.sign(x + 1e-9) if eqx.is_inexact_array(x) else x
        for x in leaves
    )


@eqx.filter_jit
def greedy_play(agent, draw):
    """Three steps of seven episodes, on random observations."""

    def play(key):
        memory, steps = agent.start(key=key), []
        for own in jr.split(key, 3):
            action, memory, _ = agent.step(obs := draw(own), memory, key=own, explore=False)
            steps.append((plain(obs), plain(action)))
        return steps

    return jax.vmap(play)(keys(7))


def check_elsewhere(cases, folder):
    for name, (agent, space, draw) in cases.items():
        for suffix in FORMATS:
            rl.export(folder / f"{name}.{suffix}", agent, space)
        steps = jax.device_get(greedy_play(agent, draw))
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(steps))
    output = run_code(FOREIGN.replace("FOLDER", repr(str(folder))), PYTHONPATH="")
    assert sorted(output.splitlines()) == sorted(cases)


def case(agent, space, agents=()):
    def draw(key):
        axes = agents if isinstance(agents, dict) else None
        if axes:
            return {
                x: jax.vmap(lambda key, x=x: sample(space[x], key=key))(jr.split(key, n))
                for x, n in axes.items()
            }
        one = lambda key: sample(space, key=key)  # noqa: E731
        return jax.vmap(one)(jr.split(key, agents)) if agents else one(key)

    return disturbed(agent), space, draw


def of_run(run):
    agent = run.agent
    teams = (
        {x: team.needs.agents for x, team in agent.teams.items()}
        if isinstance(agent, rl.Teams)
        else agent.needs.agents
    )
    return case(agent, run.env.observation_space, teams)


SEARCHING = {"pets", "muzero"}
SAME_ACTORS = {"droq", "redq", "td3_bc"}  # As SAC's and TD3's. Only their learning differs.
NAMES = sorted({*PRESETS, *RECURRENT, "team", "sides", "wrapped"} - SEARCHING - SAME_ACTORS)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(2))
def test_every_agent_without_a_search(part, tmp_path):
    def build(name):  # Under `jit`, a wrapper's bounds on integer actions would be traced.
        return (make if name == "wrapped" else eqx.filter_jit(make))(name, 0.1, KEY)

    check_elsewhere({name: of_run(build(name)) for name in NAMES[part::2]}, tmp_path)


class Counting(rl.AbstractPolicy):
    def start(self, *, key):
        return {"count": jnp.int32(5)}

    def step(self, obs, memory, *, key, explore=True):
        return obs * memory["count"], {"count": memory["count"] - 5}, None


@pytest.mark.slow
def test_images_statistics_and_a_memory_that_starts_elsewhere_than_0(tmp_path):
    images = {
        "large": rl.Box(0, 255, (36, 36, 3), np.uint8),
        "small": rl.Box(0, 1, (6, 6, 2), bool),
    }
    space = images | {"speed": rl.Box(-9, 9, (2,)), "gear": rl.Discrete(3)}
    actor = rl.GaussianActor(space, rl.Box(0, 2, (2,)), hidden=(4,), conv_norm=True, key=KEY)
    agent, obs = (
        rl.Normalized(rl.BC(actor), space),
        jax.vmap(lambda key: sample(space, key=key))(keys(5)),
    )
    agent = agent.observe(rl.Transition(obs, None, jnp.zeros(5), obs, None, None))
    cases = {
        "images": (agent, *case(None, space)[1:]),
        "counting": case(Counting(), space["speed"]),
    }
    check_elsewhere(cases, tmp_path)


@pytest.mark.parametrize("suffix", ["stablehlo", pytest.param("ONNX", marks=pytest.mark.slow)])
def test_a_loaded_policy_takes_any_axes_and_evaluates_as_its_agent(suffix, tmp_path):
    env, path = rl.TimeLimit(Aim(), 3), tmp_path / f"new/policy.{suffix}"
    agent = disturbed(rl.presets.sac(env, hidden=(4,), capacity=4, normalize=True, key=KEY).agent)
    rl.export(path, agent, env.observation_space)
    assert jnp.cumsum.__module__.startswith("jax.")  # jax2onnx replaces it.
    policy = rl.load_policy(path)
    expected = agent.act(jnp.full(1, 2.0), key=KEY, explore=False)
    assert_close(policy([2.0]), expected, 1e-5)
    assert_close(policy(np.full((2, 3, 1), 2.0))[1, 2], expected, 1e-5)
    assert_close(*(rl.evaluate(x, env, episodes=3, key=KEY) for x in (policy, agent)), 1e-5)
    with pytest.raises(ValueError, match=r"`obs` has shape \(2,\)"):
        policy(np.zeros(2))

    rl.export(path, Counting(), env.observation_space)
    policy = rl.load_policy(path)
    first, memory, _ = policy.step(np.ones((2, 1)), None)
    assert [first.tolist(), policy.step(np.ones((2, 1)), memory)[0].tolist()] == [
        [[5]] * 2,
        [[0]] * 2,
    ]
    with pytest.raises(TypeError, match="keeps a memory"):
        policy(np.ones(1))
    path.write_bytes(path.read_bytes()[:99])
    with pytest.raises(ValueError, match="damaged"):
        rl.load_policy(path)


@pytest.mark.usefixtures("without_type_checks")
def test_what_cannot_be_exported_is_refused_and_nothing_is_written(tmp_path):
    run, space = rl.presets.pqn(Count(), hidden=(), key=KEY), Count().observation_space
    diverged = jax.tree.map(lambda x: x * np.nan if eqx.is_inexact_array(x) else x, run.agent)
    for agent, error, message in [
        (run, TypeError, "pass `run.agent`"),
        (rl.stack([run.agent] * 2), ValueError, "rl.member"),
        (diverged, ValueError, "diverged"),
        (lambda obs, key: jr.normal(key), TypeError, "random numbers"),
    ]:
        with pytest.raises(error, match=message):
            rl.export(tmp_path / "policy", agent, space)
    with pytest.raises(ValueError, match="shape"):
        rl.export(tmp_path / "policy", run.agent, rl.Box(0, 1, (3,)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_flipped_bit_anywhere_is_refused(suffix, tmp_path):
    path = tmp_path / f"policy.{suffix}"
    rl.export(path, lambda obs, key: 1.5 * obs, rl.Box(0, 1, (2,)))
    whole = path.read_bytes()
    for i in range(len(whole)):
        path.write_bytes(whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :])
        with pytest.raises(ValueError, match="fails its checksum"):
            rl.load_policy(path)


@pytest.mark.parametrize("suffix", FORMATS)
def test_gymnasiums_spaces_and_integer_keys_go_through(suffix, tmp_path):
    path = tmp_path / f"policy.{suffix}"
    space = gym.spaces.Dict(place=gym.spaces.Box(0, 1, (1,)))
    rl.export(path, lambda obs, key: {2: obs["place"], 10: {"7": -obs["place"]}}, space)
    assert rl.load_policy(path)({"place": np.ones(1)}) == {2: 1, 10: {"7": -1}}


def test_a_whole_file_that_this_jax_cannot_read_names_both_versions(tmp_path):
    (path := tmp_path / "policy").write_bytes(
        sealed(b"new ops", {"jax": "9.9", "integer_keys": [], "env_statistics": {}})
    )
    with pytest.raises(ValueError, match=f"JAX 9.9 wrote it, and this JAX {jax.__version__}"):
        rl.load_policy(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "{}",
        lambda text: "[" * 100_000,
        lambda text: text.replace("[3]", f"[{10**10}]"),
        lambda text: text.replace("float32", "object"),
    ],
)
def test_a_bad_signature_is_refused(change, tmp_path):
    model = onnx.load(ROOT / "tests" / "exported" / "recurrent.onnx")
    (signature,) = [x for x in model.metadata_props if x.key == "eqx_rl.signature"]
    signature.value = change(signature.value)
    onnx.save(model, tmp_path / "policy.onnx")
    with pytest.raises(ValueError, match="is damaged"):
        rl.load_policy(tmp_path / "policy.onnx")
