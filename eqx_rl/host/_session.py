"""What a run on another library's environments keeps on the host, while an engine holds it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..backend._compile import for_our_devices
from ..backend._kernels import on_cpu
from ..backend._layout import Layout
from ..backend._processes import is_single_process
from ..core._policy import Decision
from ..runs._run import AbstractRun
from ..runs._source import Session
from ..runs._totals import Totals
from ..support._tree import default_float, map_arrays, replace
from ..support._types import T, Tree
from ._channel import Answer, Channel
from ._env_statistics import env_statistics_of
from ._episodes import EpisodeInfo, Episodes, seed_of
from ._pool import AbstractPool
from ._source import AbstractHostSource, Connection, Link, Status, act, first_link
from ._statistics import Statistics, read_statistics, write_statistics

Adapter: TypeAlias = Any
"""A `GymnasiumEnv` or a `PettingZooEnv`, whose modules import this one."""


@final
class HostSource(AbstractHostSource):
    def __init__(self, num_envs: int):
        self.token = jnp.zeros(num_envs, default_float())
        self.connection = None

    def layout(self, env: Adapter, shape: tuple[int, ...], data_devices: int) -> Layout:
        return Layout.of(shape, data_devices, spare_device=env._may_use_jax)

    def session(self, layout: Layout) -> "HostSession":
        return HostSession(layout)


@final
class HostSession(Session):
    """Finds a run's episodes for each chunk, and answers the chunk's calls."""

    steps_all_members = True

    def __init__(self, layout: Layout):
        self._layout = layout
        self._mark = object()  # Among the `owners` of episodes, where it keeps nothing else alive.
        self._pool: AbstractPool | None = None  # That of the last chunk.
        self._episodes: Episodes | None = None  # Those of this chunk, unless it only compiles.
        self._is_after_a_break: np.ndarray | bool = False
        self._replaced: np.ndarray | bool = False  # By PBT, since the last chunk.
        self._may_have_changed = False
        self._is_plain: bool | None = None  # That of the pool, once it has been looked at.
        self._infos: list[EpisodeInfo] = []
        self._compiled: Callable[..., Tree] | None = None

    def prepare(self, run: AbstractRun, shapes: AbstractRun) -> AbstractRun:
        env = run.env
        layout = self._layout
        env._check_members(layout.members)
        if layout.members > 1 and not is_single_process():
            raise ValueError(
                "A population on Gymnasium or PettingZoo trains in one process. Leave "
                "`jax.distributed` out, and give each process a population and a folder of its own."
            )
        if not on_cpu() and not set(layout.devices) <= set(jax.local_devices()):
            # JAX would call back in one process alone, and the others' environments stand still.
            raise ValueError(
                "On accelerators, a run on Gymnasium or PettingZoo trains on the devices of one "
                "process. Give `data_devices` at most `jax.local_device_count()`."
            )
        if run._source.num_envs != env.num_envs:
            raise ValueError(f"The run was not built for the {env.num_envs} environments of `env`.")
        self._compiled = None
        self._env = env
        self._is_plain = None
        self._spaces = env._fixed(reads_state=run.agent.needs.central_critic)
        self._horizon = run._horizon
        self._is_on_policy = run._is_on_policy
        self._info_names = tuple(run._info_names)
        member = replace(member_shapes(run, layout), env=self._spaces)
        self._link, self._decision = eqx.filter_eval_shape(for_our_devices(_first_step), member)
        if episodes := self._episodes_of(_source_of(run).token):
            episodes.owners.append(self._mark)
        connection = eqx.filter_eval_shape(self._blank_connection, layout.padded_shape)
        return self._connected(shapes, connection)

    def _blank_connection(self, shape: tuple[int, ...]) -> Connection:
        link = jax.tree.map(lambda x: jnp.zeros(shape + x.shape, x.dtype), self._link)
        return self._connection(link, False, shape)

    def _connection(
        self, link: Link, is_after_a_break: np.ndarray | bool, shape: tuple[int, ...]
    ) -> Connection:
        ended = np.zeros((*shape, 3), default_float())
        return Connection(link, np.broadcast_to(is_after_a_break, shape), ended, self._info_names)

    def _connected(self, run: AbstractRun, connection: Connection) -> AbstractRun:
        return replace(run, env=self._spaces, _source=replace(run._source, connection=connection))

    def begin_chunk(self, run: AbstractRun, iterations: int) -> None:
        if self._may_have_changed:  # A callback may have changed `env.env`, which no member steps.
            self._may_have_changed = False
            self._env._check_members(self._layout.members)
            self._is_plain = None
        if iterations:
            self._episodes = self._episodes_to_go_on(run)
        else:
            self._episodes = None

    def _episodes_to_go_on(self, run: AbstractRun) -> Episodes:
        env = self._env
        members = self._layout.members
        pool = env._pool(members)
        if pool is self._pool and not pool.is_undisturbed:
            raise ValueError(
                "The run's environment has been reset in mid-training, as by an `evaluate`, which "
                "would cut its episodes short at every record. It could not be copied, so give the "
                "evaluation another one, or give `rl.GymnasiumEnv` a name or a function."
            )
        if self._is_plain is None or pool is not self._pool:
            self._is_plain = pool.is_plain()
        self._pool = pool
        episodes = self._episodes_of(self._mark)
        is_after_a_break = self._replaced | (episodes is None)
        self._is_after_a_break = is_after_a_break
        self._replaced = False
        if np.any(is_after_a_break):
            if episodes is None and pool.is_in_use:  # A new agent inherits none from another run.
                first = jax.tree.map(lambda x: np.repeat(x, members, 0), env._first_statistics)
                write_statistics(pool.env, first, np.ones(members, bool))
            statistics = statistics_on_host(run.agent, env, self._layout)
            where = np.broadcast_to(np.ravel(is_after_a_break), members)
            write_statistics(pool.env, statistics, where)
        if episodes is None:
            seeds = self._layout.to_host(jnp.vectorize(seed_of)(run._key))
            episodes = Episodes(
                pool, seeds, self._decision, self._info_names, self._spaces.reads_state
            )
            pool.pause(episodes)
        episodes.forget(is_after_a_break)
        episodes.owners = []  # After an error they keep none, since a step may be half made.
        return episodes

    def _episodes_of(self, owner: object) -> Episodes | None:
        """The episodes under way, unless anything but `owner` has used the environments since."""
        paused = self._env._paused(self._layout.members)
        if paused is None or not any(x is owner for x in paused.owners):
            return None
        fits = eqx.tree_equal(
            paused.form, (self._decision, self._info_names, self._spaces.reads_state)
        )
        return paused if fits else None

    def connect(self, run: AbstractRun) -> AbstractRun:
        layout = self._layout
        self._channel = Channel(layout, on_any_thread=bool(self._is_plain))
        if self._episodes is None:
            connection = self._blank_connection(layout.shape)
        else:
            link = with_dtypes(self._episodes.link(self._channel.addresses()), self._link)
            connection = self._connection(link, self._is_after_a_break, layout.shape)
        return self._connected(run, layout.place(connection, consume=False))

    def call(self, chunk: Callable[..., Tree], *args: Tree) -> tuple[Tree, BaseException | None]:
        answers = {"step": self._answer_step, "rollout": self._answer_rollout}
        compiled = self._compiled or cast(Any, chunk).lower(*args).compile()
        self._compiled = compiled
        has_all_devices = 1 < jax.local_device_count() <= len(self._layout.devices)
        if on_cpu() and has_all_devices and not self._is_plain:
            answers = {name: _without_jax(answer) for name, answer in answers.items()}
        result, error = self._channel.serve(compiled, args, answers)
        if error is not None:
            self._episodes = None
        return result, error

    def _answer_step(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        episodes = cast(Episodes, self._episodes)
        if not episodes.add(inputs, self._horizon, self._is_on_policy):
            return episodes.reply(Status.GO_ON)
        reply = episodes.reply(Status.COMPLETE)
        if self._horizon == 1:
            return reply + self._take_rollout()
        return reply

    def _answer_rollout(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        return [np.full(self._layout.members, Status.COMPLETE.value), *self._take_rollout()]

    def _take_rollout(self) -> list[np.ndarray]:
        episodes = cast(Episodes, self._episodes)
        self._infos += episodes.infos
        episodes.infos.clear()
        return episodes.take_rollout(self._is_on_policy)

    def disconnect(self, run: AbstractRun, totals: Totals) -> AbstractRun:
        memory = cast(Connection, _source_of(run).connection).link.memory
        run = replace(run, env=self._env, _source=replace(run._source, connection=None))
        self._add_infos(totals.host_info)
        if self._episodes is None:
            return run
        self._episodes.memory = self._layout.restore(memory, consume=False)
        self._episodes.owners = [self._mark]
        return self._with_statistics(run)

    def _add_infos(self, sums: dict[str, np.ndarray]) -> None:
        for member, numbers, has_ended in self._infos:
            for name, value in numbers.items():
                if name not in sums:
                    sums[name] = np.zeros((*self._layout.shape, 2))
                if has_ended:
                    sums[name].reshape(-1, 2)[member] += value, 1
        self._infos.clear()

    def _with_statistics(self, run: AbstractRun) -> AbstractRun:
        """Copies the moments of the environments' wrappers into the agents."""
        layout = self._layout
        kept = env_statistics_of(run.agent)
        names = kept.keys() & self._env._statistics_shapes
        if not names:
            return run
        latest = read_statistics(self._env._pool(layout.members).env, names, layout.members)
        latest = jax.tree.map(lambda x: x.reshape(layout.shape + x.shape[1:]), latest)
        latest = kept | layout.place(latest, consume=False)
        return eqx.tree_at(lambda run: env_statistics_of(run.agent), run, latest)

    def note_parents(self, parents: np.ndarray) -> None:
        self._compiled = None  # A new `warmup_steps` may need another program.
        self._replaced = parents != np.indices(parents.shape)[-1]

    def note_handed_out(self, run: AbstractRun, *, may_change: bool) -> None:
        self._may_have_changed |= may_change
        if episodes := self._episodes_of(self._mark):
            episodes.owners.append(_source_of(run).token)


def _without_jax(answer: Answer) -> Answer:
    """While every CPU device waits for an answer, a JAX computation in it would wait for ever."""

    def guarded(inputs: list[np.ndarray]) -> Sequence[np.ndarray]:
        try:
            with jax.no_execution(True):
                return answer(inputs)
        except RuntimeError as error:
            if "no_execution" not in str(error):
                raise
            raise ValueError(
                "The environment computes with JAX, but the run leaves it no CPU device. Give "
                "`data_devices` fewer than `jax.local_device_count()`. If a callback brought this "
                "environment in, stop there, and call `train` again with the new run."
            ) from error

    return guarded


def _source_of(run: AbstractRun) -> HostSource:
    return cast(HostSource, run._source)


def _first_step(run: AbstractRun) -> tuple[Link, Decision]:
    policy = run._behaviour_policy()
    link = first_link(policy, run.env, run._source.num_envs)
    return link, act(policy, run.env, link, run._key, True)


def member_shapes(tree: T, layout: Layout) -> T:
    """The shapes of one member of a `tree` that has not been placed."""
    return map_arrays(lambda x: jax.ShapeDtypeStruct(x.shape[len(layout.shape) :], x.dtype), tree)


def with_dtypes(link: Link, like: Link) -> Link:
    """An environment may give wider numbers than its space says."""
    obs = jax.tree.map(lambda x, shape: np.asarray(x, shape.dtype), link.obs, like.obs)
    return replace(link, obs=obs)


def statistics_on_host(placed: Tree, env: Adapter, layout: Layout) -> Statistics:
    """Those that a placed policy keeps for the wrappers of `env`, with one axis of members."""

    def flat(array: Array) -> np.ndarray:
        host = layout.to_host(array)
        return host.reshape(layout.members, *host.shape[len(layout.shape) :])

    kept = env_statistics_of(placed)
    return {name: jax.tree.map(flat, kept[name]) for name in kept.keys() & env._statistics_shapes}
