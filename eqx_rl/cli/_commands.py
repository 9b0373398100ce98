"""`train`, `play` and `export`. Each only calls the library's public functions in turn."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, final

import click
import equinox as eqx
import jax.random as jr
import numpy as np
from click.core import ParameterSource

from ..core._population import member as member_of
from ..envs._foreign import suggest
from ..experiments._tasks import SUITES, is_on_host, make_env, suite_of
from ..files._arrays import from_arrays
from ..files._checkpoints import Checkpoints
from ..files._export import export as export_policy
from ..files._save import load, load_metadata
from ..files._tensors import RELEASE
from ..reporting._csv import CSVLogger
from ..reporting._diagnose import diagnose
from ..reporting._render import render
from ..support._types import Tree
from ..training._cache import use_disk_cache
from ..training._devices import use_cpu_cores
from ..training._evaluate import EndlessEpisodeError
from ..training._scores import usual_scores
from ..training._train import train as train_run
from ._options import PRESETS, Value, as_keyword, keywords_of, options_of

_INTEGER = Value(["integer"])
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_FILE = click.Path(dir_okay=False, path_type=Path)
_OFFLINE = "bc", "iql", "td3_bc"
_seed = click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    default=0,
    metavar="INTEGER",
    help="Of the random key.",
)
_episodes = click.option(
    "--episodes", type=click.IntRange(1), default=32, metavar="INTEGER", help="In an evaluation."
)
_member = click.option("--member", type=int, help="Which one; by default the one that scores best.")


@click.group(context_settings={"show_default": True})
@click.version_option(RELEASE)
def commands() -> None:
    """Trains populations of reinforcement-learning agents, shows them, and exports them."""


@final
class _Presets(click.Group):
    """Has a command for each preset, which is made when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(PRESETS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        name = cmd_name.lower().replace("-", "_")
        if name not in PRESETS:
            raise click.UsageError(
                f"There is no preset {cmd_name!r}. {suggest(name, PRESETS)}", ctx
            )
        return _train_command(name)


@commands.group(cls=_Presets, options_metavar="", subcommand_metavar="PRESET TASK [OPTIONS]")
def train() -> None:
    """Trains a preset on a task. `eqx-rl train PRESET --help` lists its options."""


def _train_command(preset: str) -> click.Command:
    summary = (PRESETS[preset].__doc__ or "").split("\n")[0].split(". `")[0].removesuffix(".")

    @click.command(preset, help=f"{summary}. An option that is left out has the preset's default.")
    @click.argument("task")
    @click.option(
        "--folder",
        type=click.Path(file_okay=False, path_type=Path),
        required=True,
        help="For the checkpoints and log.csv. The same command resumes from it.",
    )
    @click.option("--steps", type=_INTEGER, default=100_000, help="For each member.")
    @click.option(
        "--members",
        type=click.IntRange(1),
        default=1,
        metavar="INTEGER",
        help="The seeds that train at once.",
    )
    @click.option(
        "--suite",
        type=click.Choice(SUITES, case_sensitive=False),
        help="By default gymnax, or else Gymnasium.",
    )
    @click.option(
        "--data",
        type=_FILE,
        help="An offline preset's .npz or HDF5 file.",
        required=preset in _OFFLINE,
    )
    @_seed
    @_episodes
    @click.pass_context
    def command(context: click.Context, /, **options: Any) -> None:
        names = [option.name for option in own_options if option.name]
        given = [x for x in names if context.get_parameter_source(x) != ParameterSource.DEFAULT]
        settings = {name: options[name] for name in given}
        with _as_messages():
            _train(preset, settings, **{k: x for k, x in options.items() if k not in names})

    own_options = options_of(preset)
    if preset not in _OFFLINE:
        command.params = [x for x in command.params if x.name != "data"]
    command.params += own_options
    return command


def _train(
    preset: str,
    settings: dict[str, Any],
    *,
    task: str,
    folder: Path,
    steps: int,
    members: int,
    suite: str | None,
    seed: int,
    episodes: int,
    data: Path | None = None,
) -> None:
    _start()
    suite = suite_of(task, suite)
    num_envs = settings.get("num_envs") if is_on_host(suite) else None
    env = make_env(task, suite=suite, num_envs=num_envs)
    keywords = {name: as_keyword(name, value) for name, value in settings.items()}
    if "steps" in keywords_of(preset):
        keywords["steps"] = steps
    recorded = [] if data is None else [from_arrays(data, env)]
    make = functools.partial(PRESETS[preset], env, *recorded, **keywords)
    runs = eqx.filter_vmap(lambda key: make(key=key))(jr.split(jr.key(seed), members))
    # What `play` and `export` need, and the rest of the command for the record.
    notes = {"task": task, "suite": suite, "num_envs": num_envs, "preset": preset, "seed": seed}
    checkpoints = Checkpoints(folder, metadata={"eqx-rl": notes | {"settings": settings}})
    log = CSVLogger(folder / "log.csv")
    runs, history = train_run(runs, steps, checkpoints=checkpoints, callbacks=log, donate=True)
    _report(_scores(runs.agent, env, episodes, seed))
    # The returns of self-play say nothing of strength.
    if not getattr(env, "takes_turns", None) and (findings := diagnose(history)):
        click.echo(findings)


@commands.command()
@click.argument("folder", type=_FOLDER)
@click.option("--video", type=_FILE, help="Where to draw an episode: .mp4 or .gif; .html for brax.")
@click.option("--max-steps", type=_INTEGER, default=1_000, help="The most that a video shows.")
@_member
@_seed
@_episodes
def play(
    folder: Path, video: Path | None, max_steps: int, member: int | None, seed: int, episodes: int
) -> None:
    """Scores the members that `train` left in FOLDER, and can draw an episode of one."""
    with _as_messages():
        agents, env = _trained(folder)
        if member is None:
            _report(scores := _scores(agents, env, episodes, seed))
        else:
            scores = _scores(member_of(agents, member), env, episodes, seed)
            click.echo(f"Member {member}: {scores:.4g}")
        if video is not None:
            agent = member_of(agents, _best(scores) if member is None else member)
            render(agent, env, video, key=jr.key(seed), max_steps=max_steps)
            click.echo(f"Wrote {video}")


@commands.command()
@click.argument("folder", type=_FOLDER)
@click.argument("path", type=_FILE, required=False)
@_member
@_seed
@_episodes
def export(folder: Path, path: Path | None, member: int | None, seed: int, episodes: int) -> None:
    """Writes a greedy policy from FOLDER: as ONNX if PATH ends in .onnx, and else as StableHLO.

    By default PATH is FOLDER/policy.stablehlo.
    """
    path = path or folder / "policy.stablehlo"
    with _as_messages():
        agents, env = _trained(folder)
        if member is None:
            _report(scores := _scores(agents, env, episodes, seed))
            member = _best(scores)
        export_policy(path, member_of(agents, member), env.observation_space)
        click.echo(f"Wrote {path}")


def _start() -> None:
    use_cpu_cores()
    use_disk_cache()


def _trained(folder: Path) -> tuple[Tree, Any]:
    """The agents in the newest checkpoint, and their task."""
    _start()
    newest = Checkpoints(folder).latest()
    if newest is None:
        raise FileNotFoundError(f"There is no checkpoint in {folder}: run `eqx-rl train` first.")
    notes = load_metadata(newest).get("eqx-rl")
    if not isinstance(notes, dict) or not notes.keys() >= {"task", "suite", "num_envs"}:
        raise ValueError(
            f"{folder} was not written by `eqx-rl train`, so its task is unknown. In Python, use "
            "`rl.load` with `rl.render` or `rl.export`."
        )
    env = make_env(notes["task"], suite=notes["suite"], num_envs=notes["num_envs"])
    return load(newest, part="agent"), env


def _best(scores: np.ndarray) -> int:
    if len(scores) > 1 and np.isnan(scores).all():
        raise ValueError("No member has a score, so none is best. Choose one with `--member`.")
    return int(np.argmax(np.nan_to_num(scores, nan=-np.inf)))


def _scores(agents: Tree, env: Any, episodes: int, seed: int) -> np.ndarray:
    """Each member's mean score. It is NaN for one that has diverged."""
    key = jr.fold_in(jr.key(seed), np.uint32(2**32 - 1))  # No member's key.
    shape = agents.population_shape
    try:
        scores = usual_scores(agents, env, episodes=episodes, key=key)
    except EndlessEpisodeError:
        click.echo("There are no scores: the task has no time limit, and an episode did not end.")
        return np.full(shape, np.nan)
    return np.reshape(scores, (*shape, -1)).mean(-1)


def _report(scores: np.ndarray) -> None:
    for i, score in enumerate(scores):
        is_best = len(scores) > 1 and not np.isnan(score) and i == np.nanargmax(scores)
        click.echo(f"Member {i}: {score:.4g}" + " (best)" * bool(is_best))


@contextlib.contextmanager
def _as_messages() -> Iterator[None]:
    """The library's errors name their cause and its remedy, so a traceback would add nothing."""
    try:
        yield
    except (
        ImportError,
        IndexError,
        MemoryError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise click.ClickException(str(error)) from error
