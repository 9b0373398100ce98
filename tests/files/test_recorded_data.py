"""Recorded steps are read from the forms that people have, checked, and broken where they jump."""

import equinox as eqx
import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import eqx_rl as rl

from ..helpers import KEY, Count, assert_same, recorded, train


class Rooms(rl.AbstractEnv):
    """Two rooms that nobody leaves. The second pays 1 a step."""

    observation_space = property(lambda self: rl.Box(0, 9, (2,)))
    action_space = property(lambda self: rl.Box(-1, 1, (1,)))

    def reset(self, *, key):
        return 0, jnp.zeros(2)

    def step(self, state, action, *, key):
        return state, rl.Step(jnp.zeros(2), 0.01, False, False)


def columns(episodes=6, length=4):
    """An observation is the room and the time. Each episode is in the other room."""
    episode, time = np.divmod(np.arange(episodes * length), length)
    room = episode % 2
    return {
        "observations": np.stack([room, time], 1).astype(float),
        "next_observations": np.stack([room, time + 1], 1).astype(float),
        "actions": np.sin(np.arange(len(time)))[:, None],
        "rewards": room.astype(float),
        "terminals": np.zeros(len(time), bool),
        "timeouts": time == length - 1,
    }


def without(data, *names):
    return {name: x for name, x in data.items() if name not in names}


def as_steps(data):
    names = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    return rl.Transition(*(data[name] for name in names))


def empty(capacity=24, **settings):
    return rl.ReplayBuffer(rl.example_transition(Rooms()), capacity, **settings)


def assert_stays_in_its_room(buffer, longest):
    """No 3-step sum has a reward or a successor from the other room."""
    batch = buffer.sample(500, key=KEY, window=3)
    ahead = jax.vmap(lambda x, mask: rl.n_step(x, 1.0, mask))(batch.items, batch.mask)
    room, time = batch.items.obs[:, 0].T
    steps = ahead.next_obs[:, 1] - time
    assert_same(ahead.next_obs[:, 0], room)
    assert_same(ahead.reward, room * steps)
    assert steps.min() == 1 and steps.max() >= longest


def shuffled():
    order = np.random.default_rng(0).permutation(24)
    return {name: x[order] for name, x in columns().items()}


def unflagged():
    return columns() | {"timeouts": np.zeros(24, bool)}


def shifted():
    """Each step's successor is taken to be the next row's observation."""
    data = columns()
    data["next_observations"][:-1] = data["observations"][1:]
    return data


def offline(buffer):
    return rl.presets.iql(Rooms(), buffer, hidden=(), key=KEY).buffer


def online(buffer):
    agent = rl.presets.sac(Rooms(), hidden=(), capacity=8, key=KEY).agent
    return rl.OffPolicyRun(agent, Rooms(), buffer, batch_size=4, warmup_steps=0, key=KEY).buffer


@pytest.mark.parametrize("data, longest", [(shuffled, 1), (unflagged, 3), (shifted, 3)])
@pytest.mark.parametrize(
    "store",
    [
        lambda steps: empty().fill(steps),
        lambda steps: empty(num_envs=3).fill(steps),
        lambda steps: jax.jit(lambda x: empty().fill(x))(steps),
        lambda steps: offline(empty().extend(steps)),
        lambda steps: online(empty().extend(steps)),
        lambda steps: rl.from_arrays(steps, Rooms()),
    ],
)
def test_no_sum_crosses_a_break(data, longest, store):
    assert_stays_in_its_room(store(as_steps(data())), longest)


def test_without_successors_the_step_before_a_time_out_is_left_out():
    buffer = rl.from_arrays(without(columns(), "next_observations"), Rooms())
    assert buffer.size == 18
    assert_stays_in_its_room(buffer, 3)


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_iql_finds_the_values_of_two_absorbing_states_from_shuffled_rows():
    data = shuffled()
    data["observations"][:, 1] = data["next_observations"][:, 1] = 0
    settings = {"gamma": 0.9, "tau": 0.1, "hidden": (16,), "batch_size": 32, "learning_rate": 3e-3}
    run = rl.presets.iql(Rooms(), empty().fill(as_steps(data)), **settings, key=KEY)
    agent = train(run, 3_000)[0].agent
    values = [agent.agent.value_network(agent.normalize(jnp.array([x, 0.0]))) for x in (0, 1)]
    np.testing.assert_allclose(values, [0, 10], atol=0.3)


def in_npz(data, folder):
    np.savez(folder / "data.NPZ.npz", **data, infos=np.array([{}], object))
    return folder / "data.NPZ.npz"


def in_hdf5(data, folder):
    with h5py.File(folder / "data.hdf5", "w") as file:
        for name, x in (data | {"infos/qpos": np.ones(3)}).items():
            file[name] = x
    return str(folder / "data.hdf5")


def by_episode(data, _):
    episodes = [{name: x[i : i + 4] for name, x in data.items()} for i in range(0, 24, 4)]
    for x in episodes:
        x["observations"] = np.concatenate([x["observations"], x.pop("next_observations")[-1:]])
    return [without(x, "timeouts", "terminals") for x in episodes]


def wide_frame(data, _):
    frame = {"Reward": data["rewards"], " action": data["actions"][:, 0], "note": "text"}
    for name, column in [("obs_{}", "observations"), ("Next Obs[{}]", "next_observations")]:
        frame |= {name.format(i): data[column][:, i] for i in (1, 0)}
    return pd.DataFrame(frame | {"episode": np.arange(24) // 4}).reindex([-1, *range(24), 99])


FORMS = {
    "dict": lambda data, _: data,
    "npz": in_npz,
    "hdf5": in_hdf5,
    "columns of one": lambda data, _: data | {"rewards": data["rewards"][:, None]},
    "flags as floats": lambda data, _: data | {x: 1.0 * data[x] for x in ("terminals", "timeouts")},
    "lists": lambda data, _: {name: x.tolist() for name, x in data.items()},
    "tuples": lambda data, _: {name: tuple(x) for name, x in data.items()},
    "dones": lambda data, _: without(data, "timeouts") | {"dones": data["timeouts"]},
    "episodes": by_episode,
    "frame of cells": lambda data, _: pd.DataFrame({name: list(x) for name, x in data.items()}),
    "wide frame": wide_frame,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_buffer(form, tmp_path):
    buffer = rl.from_arrays(FORMS[form](columns(), tmp_path), Rooms())
    assert_same(buffer, empty().extend(as_steps(columns())))


def test_dict_observations_masks_and_actions_of_several_parts_are_read():
    class Game(Rooms):
        observation_space = rl.Masked({"at": rl.Discrete(3)}, (rl.Box(0, 1, (2,), bool),) * 2)
        action_space = rl.Discrete(2), rl.Discrete(2)

    masks = np.array([[[1, 0], [1, 1]], [[1, 1], [0, 1]]])
    data = {"obs.at": [0, 1], "next_obs/at": [1, 2], "action": [[0, 1], [1, 1]], "reward": [1, 2]}
    steps = rl.from_arrays(data | {"action_mask": masks}, Game())._ring.items
    assert steps.obs.obs["at"].tolist() == [0, 1] and steps.action[0].tolist() == [0, 1]
    assert steps.obs.legal[0].tolist() == [[1, 0], [1, 1]]
    assert steps.next_obs.legal[1].tolist() == [[0, 1], [1, 1]]


def changed(name, row, value):
    data = columns()
    data[name] = data[name].astype(float)
    data[name][row] = value
    return data


@pytest.mark.parametrize(
    "data, message",
    [
        (without(columns(), "rewards"), "no column `rewards`"),
        (changed("rewards", 5, np.nan), "`rewards` at row 5 holds nan"),
        (changed("timeouts", 2, 0.5), "`timeouts` holds 0.5 in row 2, which is not 0 or 1"),
        (changed("observations", 3, 255), "`observations` at row 3 holds 255.*units"),
        (changed("actions", 1, 1.5), "`actions` at row 1 holds 1.5"),
        (columns() | {"actions": np.zeros((23, 1))}, r"`actions` has the shape \(23, 1\)"),
        (columns() | {"obs": np.zeros((24, 2))}, "both hold the observations"),
        (without(columns(), "terminals", "timeouts") | {"dones": np.ones(24)}, "Rename it"),
        (without(columns(), "timeouts", "next_observations"), "where an episode ends"),
        ([columns(), changed("rewards", 0, np.inf)], "row 0 of episode 1"),
        (without(columns(), "terminals") | {"is_terminal": [0] * 24}, "`is_terminal` seems to"),
        ([{"obs": [0, 0], "action": 0, "reward": 1}], "a dict for each step"),
        (columns() | {"observations": ["[0 1]"] * 24}, "which is no number"),
        ([], "no step"),
        ("steps.csv", "pandas.read_csv"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused_by_name(data, message):
    with pytest.raises(ValueError, match=message):
        rl.from_arrays(data, Rooms())


def test_states_that_are_numbered_from_1_are_refused_with_or_without_an_environment():
    class Cells(Count):
        observation_space = property(lambda self: rl.Discrete(4))

    states, no = np.arange(1, 5), np.zeros(4, bool)
    steps = rl.Transition(states, 0 * states, 1.0 * states, states, no, no)
    data = rl.ReplayBuffer(rl.example_transition(Cells()), 4).fill(steps)
    agent = rl.DQN(rl.QNetwork(rl.Discrete(4), rl.Discrete(2), hidden=(), key=KEY))
    for env in (Cells(), None):
        with pytest.raises(ValueError, match="holds 4, outside 0 to 3: renumber"):
            rl.OfflineRun(agent, data, env=env, key=KEY)


def test_a_prefilled_buffer_is_checked_and_fill_overwrites_nothing():
    with pytest.raises(ValueError, match="`reward` at step 1 of episode 1 in `buffer` holds nan"):
        online(empty().fill(as_steps(changed("rewards", 5, np.nan))))
    with pytest.raises(ValueError, match="buffer of 40, which holds 24, with 24 steps"):
        empty(40).fill(as_steps(columns())).fill(as_steps(columns()))


def test_episodes_of_many_lengths_are_filled_in_by_one_program(compilations):
    buffer = empty(1_000).fill(as_steps(columns(1, 1)))
    compilations.clear()
    for length in range(2, 10):
        buffer = buffer.fill(as_steps(columns(2, length)))
    assert not compilations and buffer.size == 89
    assert_stays_in_its_room(buffer, 3)


@pytest.mark.slow
@pytest.mark.parametrize("given_as", ["data", "buffer"])
def test_an_agents_statistics_see_the_recorded_steps(given_as):
    """With a discount of 0 the returns are the rewards: here 5 and 15, and online 0.01."""
    steps = as_steps(columns() | {"rewards": 5 + 10 * columns()["rewards"]})
    settings = {"hidden": (4,), "gamma": 0.0, "scale_rewards": "deviation", "capacity": 8}
    agent = rl.presets.xqc(Rooms(), **settings, key=KEY).agent
    buffers = {"buffer": empty(num_envs=2), "data": empty().fill(steps)}
    if given_as == "buffer":
        buffers = {"buffer": empty(num_envs=2).fill(steps)}
    run = rl.OffPolicyRun(agent, Rooms(), **buffers, batch_size=4, warmup_steps=99, key=KEY)
    seen = np.r_[steps.reward, [0.01] * 4]
    assert train(train(run, 2)[0], 2)[0].agent.scale == pytest.approx(seen.std(), rel=1e-4)


def test_a_sweep_over_a_partial_shares_its_data():
    data, held = recorded(Count()), []

    def note(runs):
        held.append(runs.buffer._ring._items.rows)
        return runs.agent.learning_rate

    make = eqx.Partial(rl.presets.bc, Count(), data, hidden=(), batch_size=2)
    settings = {"seeds": 2, "key": KEY, "progress": False, "evaluate": note}
    rl.sweep(make, {"learning_rate": [0.1, 0.2]}, 1, **settings)
    assert held[0] is data._ring._items.rows


@pytest.mark.parametrize("period", [1, 4])
def test_time_outs_in_a_task_that_goes_on_keep_their_true_successors(period):
    obs = np.stack([np.zeros(13), np.arange(13.0)], 1)
    ends = np.arange(1, 13) % period == 0
    steps = rl.Transition(obs[:-1], np.zeros((12, 1)), np.arange(12.0), obs[1:], 0 * ends > 0, ends)
    assert_same(empty(12).fill(steps), empty(12).extend(steps))


def test_rows_are_sorted_by_episode_and_step_or_refused_if_nothing_says_their_order():
    data = without(columns(), "next_observations", "timeouts")
    data |= {"episode": np.arange(24) // 4, "timestep": 0.1 * (np.arange(24) % 4)}
    mixed = {name: x[np.random.default_rng(0).permutation(24)] for name, x in data.items()}
    expected = rl.from_arrays(without(columns(), "next_observations"), Rooms())
    assert_same(rl.from_arrays(mixed, Rooms()), expected)
    with pytest.raises(ValueError, match="rows are followed by their successor"):
        rl.from_arrays(without(mixed, "episode"), Rooms())


def test_a_column_of_time_outs_that_would_not_be_read_is_refused_beside_terminals():
    columns = {"obs": np.zeros((3, 1)), "actions": [0] * 3, "rewards": [0.0] * 3}
    columns |= {"terminals": [False, False, True], "is_truncated": [True, False, False]}
    with pytest.raises(ValueError, match="`is_truncated` seems to mark"):
        rl.from_arrays(columns, Count())
