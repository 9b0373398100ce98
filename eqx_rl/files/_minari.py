"""Reading and writing Minari's datasets, through its own package."""

import itertools
import json
import shutil
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jax
import numpy as np

from ..backend._memory import check_fits, tree_bytes
from ..backend._processes import to_host
from ..buffers._recorded import check_steps
from ..buffers._uniform import ReplayBuffer
from ..core._data import Masked, Transition
from ..core._env import HasSpaces, Spaces
from ..core._rollout import example_transition
from ..core._spaces import flatten_space
from ..host._gymnasium import GymnasiumEnv
from ..host._spaces import LAYOUTS, decode, encode, recorded_spaces, to_gymnasium
from ..runs._environments import adapt
from ..support._extras import import_extra
from ..support._tree import conform, describe
from ..support._types import Obs
from ._arrays import clipped, full_buffer
from ._greedy import plain


def _minari(user: str) -> ModuleType:
    return import_extra("minari", "minari", f"`{user}`")


def _check_states_its_spaces(minari: ModuleType, dataset_id: str) -> None:
    """To find spaces that are not stated, Minari imports and calls what the dataset names."""
    folder = minari.storage.get_dataset_path(dataset_id) / "data"
    if folder.is_dir():
        metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
        if not metadata.keys() >= {"observation_space", "action_space"}:
            raise ValueError(
                f"The dataset {dataset_id!r} does not state its spaces, so opening it would run "
                "the code that it names. If you trust it, pass `minari.load_dataset(id)`."
            )


def from_minari(dataset: Any, *, clip_actions: bool = False) -> ReplayBuffer:
    """A full buffer with every step of a Minari dataset, in order. It needs the extra `minari`.

    Values are converted as `GymnasiumEnv` converts them. An episode whose last step is neither
    terminated nor truncated counts as truncated. Infos are left out.

    Args:
        dataset: A `minari.MinariDataset`, or the id of one that is on this machine.
        clip_actions: Whether to clip continuous actions to their bounds, as many environments do
            themselves, and not refuse the dataset.

    Raises:
        ValueError: For a wrong shape, a number that is not finite, or an action out of bounds. It
            names the episode and the field.
    """
    minari = _minari("from_minari")
    if isinstance(dataset, str):
        _check_states_its_spaces(minari, dataset)
        dataset = minari.load_dataset(dataset)
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(f"`dataset` must be a Minari dataset or its id, got {describe(dataset)}.")
    try:
        spaces = recorded_spaces(dataset)
    except TypeError as error:
        error.add_note(
            "For a dataset, `fill` a buffer with the parts of its episodes that you need."
        )
        raise
    example = example_transition(spaces)
    remedy = "take some episodes, with `dataset.filter_episodes`"
    check_fits(2 * int(dataset.total_steps) * tree_bytes(example), "Reading this dataset", remedy)
    episodes = [
        _read(dataset, x, spaces, clip_actions) for x in dataset.iterate_episodes() if len(x)
    ]
    if not episodes:
        raise ValueError(f"The dataset {dataset.id} has no steps.")
    steps = jax.tree.map(lambda *parts: np.concatenate(parts), *episodes)
    del episodes
    return full_buffer(example, steps)


def _read(dataset: Any, episode: Any, spaces: Spaces, clips: bool) -> Transition:
    count = len(episode)
    where = f"episode {episode.id} of {dataset.id}"

    def misfit(name: str, given: str, space: object) -> ValueError:
        return ValueError(
            f"`{name}` of {where} has {given}, which does not fit {space}. An episode of {count} "
            f"rewards has as many actions and ends, and {count + 1} observations. Mend it, or "
            "leave it out with `dataset.filter_episodes`."
        )

    def column(name: str) -> np.ndarray:
        values = np.asarray(getattr(episode, name))
        if values.shape != (count,) or values.dtype.kind not in "biuf":
            raise misfit(name, describe(values), "one number for each step")
        return values

    seen = encode(
        dataset.observation_space, episode.observations, (count + 1,), "observations", misfit
    )
    action = encode(dataset.action_space, episode.actions, (count,), "actions", misfit)
    if isinstance(spaces.observation_space, Masked):
        seen = Masked(**seen)
    if clips:
        action = jax.tree.map(clipped, action, spaces.action_space)
    terminated, truncated = (column(x).astype(bool) for x in ("terminations", "truncations"))
    truncated[-1] |= ~terminated[-1]
    with np.errstate(over="ignore"):
        reward = column("rewards").astype(jax.dtypes.canonicalize_dtype(float))
    obs, next_obs = (
        jax.tree.map(lambda x, rows=rows: x[rows], seen) for rows in (np.s_[:-1], np.s_[1:])
    )
    steps = Transition(obs, action, reward, next_obs, terminated, truncated)
    names = {
        "obs": "observations",
        "next_obs": "observations",
        "action": "actions",
        "reward": "rewards",
    }
    check_steps(steps, spaces, lambda row: f"step {row} of {where}", names)
    return steps


def to_minari(dataset_id: str, transitions: Transition, env: HasSpaces, **metadata: Any) -> Any:
    """Writes steps as a new Minari dataset, and returns that. It needs the extra `minari`.

    Images are stored without loss. Extras and infos are left out, and a `Masked` observation
    becomes a dict, which `from_minari` reads as one again.

    Args:
        dataset_id: Such as `"pendulum/expert-v0"`. Minari keeps it under `MINARI_DATASETS_PATH`.
        transitions: Consecutive steps, `[steps]` as from `rollout`, or `[rollouts, steps]` as from
            its `vmap`. Each rollout's last episode, if it has not ended, counts as truncated.
        env: Gives the spaces. Of a Gymnasium environment, Minari also notes how to make it,
            unless a wrapper or an argument cannot be written down.
        **metadata: For `minari.create_dataset_from_buffers`, such as `author` and `description`.
    """
    minari = _minari("to_minari")
    env = adapt(env)
    if not isinstance(transitions, Transition) or np.ndim(transitions.reward) not in (1, 2):
        raise TypeError(
            "`transitions` must be an `rl.Transition` of one agent's steps, `[steps]` or "
            f"`[rollouts, steps]`, got {describe(getattr(transitions, 'reward', transitions))}."
        )
    if not isinstance(env, HasSpaces):
        raise TypeError(f"`env` must be an environment, got {describe(env)}.")
    if isinstance(env, GymnasiumEnv) and not env._codec.masks and env._codec.first_action is None:
        seen = env._codec.observation_space
        actions = env._codec.action_space
        metadata = {"env": _recipe(env)} | metadata
    else:
        env = recorded_spaces(env)
        seen = to_gymnasium(env.observation_space)
        actions = to_gymnasium(env.action_space)
    episodes = [
        minari.data_collector.EpisodeBuffer(
            id=i,
            observations=decode(
                seen,
                plain(jax.tree.map(lambda a, b: np.concatenate([a, b[-1:]]), x.obs, x.next_obs)),
            ),
            actions=decode(actions, plain(x.action)),
            rewards=x.reward,
            terminations=x.terminated,
            truncations=np.r_[x.truncated[:-1], x.truncated[-1] | ~x.terminated[-1]],
        )
        for i, x in enumerate(_episodes(transitions, env))
    ]
    spaces = {"observation_space": seen, "action_space": actions}
    metadata = {"jpeg_encoding": False} | metadata
    folder = minari.storage.get_dataset_path(dataset_id)
    is_new = not folder.exists()
    try:
        dataset = minari.create_dataset_from_buffers(dataset_id, episodes, **spaces, **metadata)
        layouts = [getattr(x, "layout", None) for x in flatten_space(env.observation_space)[0]]
        if any(layouts):  # Gymnasium's spaces have no place for them.
            dataset.storage.update_metadata({LAYOUTS: json.dumps(layouts)})
        return dataset
    except BaseException:
        if is_new:  # Half a dataset would block its id.
            shutil.rmtree(folder, ignore_errors=True)
        raise


def _recipe(env: GymnasiumEnv) -> Any:
    """Its spec, if Minari can store that and make the environment from it."""
    spec = env._spec
    if spec is None or any(wrapper.kwargs is None for wrapper in spec.additional_wrappers):
        return None
    try:
        spec.to_json()
    except (TypeError, ValueError):  # An argument is a function, or an array.
        return None
    return spec


def _episodes(transitions: Transition, env: HasSpaces) -> Iterator[Transition]:
    x = transitions
    example = example_transition(Spaces(env.observation_space, env.action_space))
    steps = Transition(x.obs, x.action, x.reward, x.next_obs, x.terminated, x.truncated)
    leading = np.shape(x.reward)
    if not all(leading):
        raise ValueError("`transitions` has no steps.")
    steps = conform(steps, example, "transitions", leading)
    steps = jax.tree.map(lambda x: to_host(x).reshape(-1, *x.shape[len(leading) :]), steps)
    ends = steps.terminated | steps.truncated
    ends[leading[-1] - 1 :: leading[-1]] = True
    for i, (start, stop) in enumerate(itertools.pairwise([0, *np.flatnonzero(ends) + 1])):
        episode = jax.tree.map(lambda x, rows=np.s_[start:stop]: x[rows], steps)
        check_steps(
            episode, Spaces(None, env.action_space), lambda row, i=i: f"step {row} of episode {i}"
        )
        _check_consecutive(episode.obs, episode.next_obs, i)
        yield episode


def _check_consecutive(obs: Obs, next_obs: Obs, episode: int) -> None:
    """Minari stores each observation once, so any other `next_obs` would be lost."""
    for now, ahead in zip(jax.tree.leaves(obs), jax.tree.leaves(next_obs)):
        if (rows := np.nonzero(now[1:] != ahead[:-1])[0]).size:
            raise ValueError(
                f"`next_obs` at step {rows[0]} of episode {episode} is not the next step's `obs`. "
                "Give steps in the order they were taken, with time as the last leading axis, and "
                "mark each break as `truncated`."
            )
