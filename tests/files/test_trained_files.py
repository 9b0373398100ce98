"""Scripts of an earlier release resume their checkpoints, though today they build other trees."""

import functools
import json
import shutil

import equinox as eqx
import jax
import numpy as np
import pytest

import eqx_rl as rl
from eqx_rl.files._identity import Identity
from eqx_rl.files._names import outline
from eqx_rl.files._older_buffers import with_columns
from eqx_rl.files._older_starts import identity_from_format_2
from eqx_rl.files._saved_tree import opened
from eqx_rl.training._history import columns_of
from eqx_rl.training._notes import CheckpointNotes

from .. import exported
from ..helpers import KEY, assert_same, differ, slow_for
from ..trained import CHECKPOINT, FOLDER, behaviour, intercepted, scripts
from ..trained.scripts import SCRIPTS, STEPS

pytestmark = pytest.mark.filterwarnings("ignore:.*(is kept as|loaded as it was saved)")
QUICK = {"dqn", "log_2"}  # The rest run with the slow tests.
DRAWN = "action", "extras"  # With a key, whose stream is free to change.
# A function of the script's is part of these agents.
NEED_THEIR_SCRIPT = {"own_optimizer", "xqc"}


def test_every_folder_has_a_script():
    assert {path.parent.name for path in FOLDER.glob("*/expected.json")} == SCRIPTS.keys()


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: shutil.copytree(FOLDER / name, tmp_path / name)


@pytest.mark.parametrize("name", slow_for(SCRIPTS, lambda name: name not in QUICK))
def test_it_loads_as_recorded_and_trains_on(name, copy_of):
    folder = copy_of(name)
    written = {path: path.stat().st_ino for path in folder.rglob(CHECKPOINT)}
    with intercepted() as built:
        result, history = SCRIPTS[name](folder)
    # A script that started again would end alike, but would have written these anew.
    assert written and written == {path: path.stat().st_ino for path in written}

    path = max(written)
    loaded = rl.load(path, built[0])
    env = rl.member(loaded.env, 0) if loaded.population_shape else loaded.env
    found = behaviour(loaded.agent, env)
    for key, numbers in json.loads((folder / "expected.json").read_text())["loaded"].items():
        if not key.endswith(DRAWN):
            np.testing.assert_allclose(found[key], numbers, 1e-3, 1e-4, err_msg=key)
    assert_names_are_todays(path, loaded)
    if name not in NEED_THEIR_SCRIPT:
        assert_same(
            rl.load(path, part="agent"), rl.load(path, part="agent", like=unwrapped(loaded))
        )

    assert (history.steps[..., -1] == STEPS).all() and not history.diverged.any()
    if not name.startswith("sweep"):
        for column, saved in columns_of(rl.load_history(path)).items():
            assert_same(columns_of(history)[column][..., : saved.shape[-1]], saved)
        assert differ(result.agent, loaded.agent)
    if (folder / "log.csv").exists():
        assert (folder / "log.csv").read_text().count("\n") == 1 + 2 * 2


def unwrapped(run):
    is_added = type(run.agent).__name__ in ("Renumbered", "WithEnvStatistics")
    return run.agent.agent if is_added else run.agent


def assert_names_are_todays(path, loaded):
    """Comparisons pass over a name that one side lacks, so a rename would turn them off unseen."""
    with opened(path) as file:
        is_older, run = file.table.version < 3, loaded
        if is_older:
            run = with_columns(eqx.tree_at(lambda run: run.agent, loaded, unwrapped(loaded)))
        assert file.table.static.keys() - outline(run).static.keys() == set()
        saved = CheckpointNotes.read(file).experiment()
    if saved is not None:
        saved = identity_from_format_2(saved) if is_older else saved
        today = Identity.of(run, None, None, with_names=is_older)
        assert saved.arrays.keys() - today.arrays.keys() == set()
        lost = {x for x in saved.settings.keys() - today.settings.keys() if "(code" not in x}
        assert not {x for x in lost if not x.startswith("pbt") and "channels_first" not in x}


@pytest.mark.slow
def test_the_file_wins_where_a_preset_now_builds_another_tree(copy_of, monkeypatch):
    """`ppo` has come to normalise integers, and to read these as an image with channels first."""
    folder = copy_of("counts")
    with intercepted() as built, pytest.warns(UserWarning) as messages:
        resumed, _ = SCRIPTS["counts"](folder)
    (message,) = [str(x.message) for x in messages]
    assert "integer observations are not normalised" in message and "read as 'HWC'" in message
    obs = np.ones((3, 4, 4), np.int32)
    assert built[0].agent.normalize(obs).dtype == np.float32
    assert resumed.agent.normalize(obs).dtype == np.int32

    monkeypatch.setattr(scripts, "STEPS", STEPS + 16)  # Its new checkpoints go on in the same way.
    again, history = SCRIPTS["counts"](folder)
    assert jax.tree.structure(again) == jax.tree.structure(resumed)
    assert history.steps.tolist() == [24, 48, 64]

    rl.save(folder / "agent.safetensors", again.agent)  # So does a file that the script saves.
    assert_same(rl.load(folder / "agent.safetensors", built[0].agent), again.agent)


@pytest.mark.parametrize(
    "change, named",
    [
        ({"gamma": 0.9}, "gamma` was 0.99, but this run has 0.9"),
        ({"max_grad_norm": 1.0}, "max_grad_norm` was 0.5"),
        ({"hidden": (5,)}, r"is float32\[.*4.*\] in the file"),
        ({"num_epochs": 2}, "num_epochs` is 1 in the file"),
        ({"key": KEY}, "`key` was"),
    ],
)
def test_a_setting_that_the_file_contradicts_is_still_refused(change, named, copy_of, monkeypatch):
    ppo = rl.presets.ppo
    monkeypatch.setattr(rl.presets, "ppo", lambda env, **given: ppo(env, **given | change))
    with pytest.raises(ValueError, match=named):
        SCRIPTS["counts"](copy_of("counts"))


def test_so_are_a_mask_that_is_asked_for_and_edited_code(copy_of, monkeypatch):
    folder, adapter = copy_of("unmasked"), rl.GymnasiumEnv
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="does not match"):
        patch.setattr(rl, "GymnasiumEnv", functools.partial(adapter, action_mask=True))
        SCRIPTS["unmasked"](folder)
    code = scripts.Doors.step.__code__
    edited = code.replace(co_consts=tuple(8 if x == 7 else x for x in code.co_consts))
    monkeypatch.setattr(scripts.Doors.step, "__code__", edited)
    with pytest.raises(ValueError, match=r"another experiment.*step \(code"):
        SCRIPTS["unmasked"](folder)


def test_so_is_the_edited_code_of_an_environment_without_fields(copy_of, monkeypatch):
    code = scripts.Counts.step.__code__
    edited = code.replace(co_consts=tuple(2 * x if type(x) is float else x for x in code.co_consts))
    monkeypatch.setattr(scripts.Counts.step, "__code__", edited)
    with pytest.raises(ValueError, match=r"another experiment.*step \(code"):
        SCRIPTS["counts"](copy_of("counts"))


def test_a_buffer_that_was_shifted_to_0_comes_back_in_the_environments_numbers(copy_of):
    steps = SCRIPTS["shifted"](copy_of("shifted"))[0].buffer._ring.items
    assert_same(steps.next_obs, np.clip(steps.obs + steps.action, 1, 3))


@pytest.mark.parametrize("name", json.loads((exported.FOLDER / "actions.json").read_text()))
def test_an_exported_policy_acts_as_it_did(name):
    expected = json.loads((exported.FOLDER / "actions.json").read_text())[name]
    np.testing.assert_allclose(exported.actions(exported.FOLDER / name), expected, atol=1e-6)


def test_one_that_counts_from_0_is_evaluated_in_the_environments_numbers():
    policy = rl.load_policy(exported.FOLDER / "shifted.stablehlo")
    position, total = 2, 0
    for _ in range(7):
        position = np.clip(position + int(policy(np.int32(position - 1))) - 1, 1, 3)
        total += position
    assert rl.evaluate(policy, scripts.Dial(), episodes=1, key=KEY) == total
