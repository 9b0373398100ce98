"""Advancing a run whose environments live on the host: a Python loop around compiled calls."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import NoReturn, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..agents._env_statistics import env_statistics_of
from ..backend._compile import for_our_devices
from ..backend._layout import Layout
from ..backend._loops import any_member, loop
from ..backend._processes import is_single_process
from ..backend._random import split
from ..backend._shared import reshared, substitute, unshared
from ..core._data import Transition
from ..core._divergence import count_infinities
from ..core._env import Spaces
from ..core._rollout import example_transition
from ..host._gymnasium import GymnasiumEnv
from ..host._pools import AbstractPool
from ..host._statistics import Statistics, read_statistics, write_statistics
from ..support._tree import replace
from ..support._types import Tree, default_float
from ._engine import AbstractEngine
from ._host_acting import Acting, Signature
from ._host_episodes import EpisodeInfo, Episodes, seed_of
from ._packing import Packing
from ._run import AbstractRun, AbstractSource
from ._totals import Ended, Report, Totals, add_report


@final
class _Collected(eqx.Module):
    """Stands in for a run's source in compiled code, with what the host has collected."""

    transitions: Transition
    sums: Float[Array, " 3"]

    def collect(self, *_: object) -> tuple[Transition, "_Collected"]:
        return self.transitions, self

    def count_episodes(self, _: Transition) -> tuple["_Collected", Ended]:
        episodes, total_return, total_length = self.sums
        return self, Ended(episodes.astype(jnp.int32), total_return, total_length)


@eqx.filter_jit  # So that finding the names of the metrics costs no second trace.
def _step(run: Tree, spaces: Spaces, collected: Tree, lockstep: bool) -> tuple[Tree, Report]:
    """One iteration of a run without its `env`, on the result of `Episodes.collect`."""
    row, sums = collected
    source = _Collected(Transition(*jax.tree.map(lambda x: x.swapaxes(0, 1), row)), sums)
    new, report = replace(run, env=spaces, _source=source)._step(lockstep=lockstep)
    return replace(new, env=None, _source=run._source), report


@final
class _Programs:
    """A run's compiled calls. From `pack` to `unpack`, the run and its totals are a packed state.

    Attributes:
        message: What the host sends: `(collected, is_due, acting's inputs)`.
    """

    def __init__(self, signature: Signature, lockstep: bool):
        run, spaces = signature.tree.shapes, signature.spaces
        self.signature, self._spaces, self._lockstep = signature, spaces, lockstep
        policy = eqx.filter_eval_shape(self._policy, run)
        self.acting = acting = Acting(signature, policy, explore=True)
        collected = eqx.filter_eval_shape(_example, spaces, acting.outputs.shapes, run._horizon)
        step = for_our_devices(_step)
        self.report = eqx.filter_eval_shape(step, unshared(run), spaces, collected, lockstep)[1]
        self._state = Packing.of((run, Totals.zeros((), self.report).array))
        self.message = Packing.of((collected, np.zeros((), bool), acting.inputs.shapes))
        self.act = acting.compile(self._act)
        self.learn_and_act = acting.compile(self._learn_and_act, donate=True, mapped=2)
        self.pack = acting.compile(self._pack, donate=True)
        self.unpack = acting.compile(self._unpack, donate=True)

    def _pack(self, arrays: Tree, totals: Array, is_interrupted: Array) -> list[Array]:
        run = eqx.combine(arrays, self._state.shapes[0])
        return self._state.pack((run._end_episodes(is_interrupted), totals))

    def _unpack(self, state: Tree) -> Tree:
        run, totals = self._state.unpack(state)
        return eqx.filter(run, eqx.is_array), totals, count_infinities(run.agent)

    def _policy(self, run: Tree) -> Tree:
        return replace(run, env=self._spaces)._behaviour_policy()

    def _choose(self, run: Tree, inputs: Tree) -> list[Array]:
        return self.acting.act(self._policy(run), inputs, split(run._key, 3)[1])

    def _act(self, state: Tree, inputs: Tree) -> list[Array]:
        return self._choose(self._state.unpack(state)[0], self.acting.inputs.unpack(inputs))

    def _learn_and_act(self, state: Tree, message: Tree, data: Tree) -> Tree:
        """A chunk's first call only acts. With one program, where chunks end changes no bit."""
        collected, is_due, inputs = self.message.unpack(message)

        def learn(carry: Tree) -> Tree:
            run, report = _step(substitute(carry[0], data), self._spaces, collected, self._lockstep)
            return reshared(run, carry[0]), add_report(carry[1], report)

        run, totals = loop(any_member(is_due).astype(jnp.int32), learn, self._state.unpack(state))
        return self._state.pack((run, totals)), self._choose(run, inputs)


_programs_for = functools.lru_cache(64)(_Programs)


@final
class HostEngine(AbstractEngine):
    """One compiled call learns from an iteration's steps and chooses the next actions."""

    _was_shown: bool = False
    _pool: AbstractPool | None = None  # That of the last chunk.
    _replaced: np.ndarray | bool = False  # The members that PBT has replaced since the last chunk.

    def _prepare(self, run: Tree) -> Report:
        env, layout = run.env, self._layout
        env._check_members(layout.members)
        if layout.members > 1 and not is_single_process():
            raise ValueError(
                "A population on Gymnasium trains in one process. Leave `jax.distributed` out, and "
                "give each process a population and a folder of its own."
            )
        if run.steps_per_iteration != run._horizon * env.num_envs:
            raise ValueError(f"The run was not built for the {env.num_envs} environments of `env`.")
        signature = Signature.of(replace(run, env=None), env, layout)
        self._programs = _programs_for(signature, self._lockstep)
        if episodes := self._episodes_of(run._source.token, env):
            episodes.owners.append(self._mark)
        return self._programs.report

    @functools.cached_property
    def _mark(self) -> object:
        return object()

    def advance(self, iterations: int) -> None:
        layout, env, programs = self._layout, self._run.env, self._programs
        acting, send = programs.acting, programs.message.packer_on_host(layout)
        send_inputs = acting.inputs.packer_on_host(layout)
        collected, _, inputs = programs.message.zeros_on_host(layout.members)
        if self._was_shown:  # A callback may have changed `env.env`, which no member steps.
            self._was_shown = False
            env._check_members(layout.members)
        episodes, is_interrupted = self._go_on() if iterations else (None, False)
        run = replace(self._donated(), env=None)
        given = self.totals.array, np.broadcast_to(is_interrupted, layout.shape)
        state = _quietly(programs.pack, eqx.filter(run, eqx.is_array), *map(layout.pad, given))

        def act() -> Tree:
            packed = send_inputs(episodes.inputs if episodes else inputs)
            return acting.outputs.unpack_on_host(programs.act(state, packed), layout)

        flags = np.zeros(layout.members, bool), np.ones(layout.members, bool)
        try:
            for i in range(iterations + 1):
                message = collected, flags[i > 0], episodes.inputs if episodes else inputs
                self.is_intact = False
                state, outputs = programs.learn_and_act(state, send(message), self._data)
                outputs = acting.outputs.unpack_on_host(outputs, layout)
                self.iterations, self.is_intact = self.iterations + (i > 0), True
                if episodes and i < iterations:
                    collected = episodes.collect(outputs, act, run._horizon, run._is_on_policy)
                    if episodes.infos:
                        self._add_infos(episodes.infos)
            if episodes:  # After an error they have no owner, since a step may be half made.
                episodes.owners = [self._mark]
            elif run._horizon > 1:  # There were no iterations to make: only compile.
                act()
        finally:
            if self.is_intact:
                arrays, totals, infinities = _quietly(programs.unpack, state)
                self._run = replace(eqx.combine(arrays, run), env=env)
                self.totals = dataclasses.replace(self.totals, array=layout.to_host(totals))
                self.infinities = layout.to_host(infinities)
        if episodes:
            self._keep_statistics()

    def _keep_statistics(self) -> None:
        """Copies the moments of the environments' wrappers into the agents."""
        layout, env = self._layout, self._run.env
        kept = env_statistics_of(self._run.agent)
        if not (names := kept.keys() & env._statistics_shapes):
            return
        latest = read_statistics(env._pool(layout.members).env, names, layout.members)
        latest = jax.tree.map(lambda x: x.reshape(layout.shape + x.shape[1:]), latest)
        latest = kept | layout.place(latest, consume=False)
        self._run = eqx.tree_at(lambda run: env_statistics_of(run.agent), self._run, latest)

    def _add_infos(self, infos: list[EpisodeInfo]) -> None:
        """Moves `infos` into the totals."""
        sums, shape = self.totals.host_info, self._layout.shape
        for member, numbers, has_ended in infos:
            for name, value in numbers.items():
                if name not in sums:
                    sums[name] = np.zeros((*shape, 2))
                if has_ended:
                    sums[name].reshape(-1, 2)[member] += value, 1
        infos.clear()

    def _go_on(self) -> tuple[Episodes, np.ndarray | bool]:
        """The episodes to go on with, and the members whose stored steps they do not follow."""
        env, members = self._run.env, self._layout.members
        is_interrupted, self._replaced = self._replaced, False
        pool, episodes = env._pool(members), self._episodes_of(self._mark, env)
        if pool is self._pool and not pool.is_undisturbed:
            raise ValueError(
                "The run's environment has been reset in mid-training, as by an `evaluate`, which "
                "would cut its episodes short at every record. It could not be copied, so give the "
                "evaluation another one, or give `rl.GymnasiumEnv` a name or a function."
            )
        self._pool, is_interrupted = pool, is_interrupted | (episodes is None)
        if np.any(is_interrupted):
            statistics = statistics_on_host(self._run.agent, env, self._layout)
            if episodes is None and pool.is_in_use:  # A new agent inherits none from another run.
                first = jax.tree.map(lambda x: np.repeat(x, members, 0), env._first_statistics)
                write_statistics(pool.env, first, np.ones(members, bool))
            write_statistics(
                pool.env, statistics, np.broadcast_to(np.ravel(is_interrupted), members)
            )
        if episodes is None:
            seeds = self._layout.to_host(jnp.vectorize(seed_of)(self._run._key))
            episodes = Episodes(pool, seeds, self._programs.acting)
            pool.pause(episodes)
        episodes.forget(is_interrupted)
        episodes.owners = []
        return episodes, is_interrupted

    def _episodes_of(self, owner: object, env: Tree) -> Episodes | None:
        """The episodes under way, unless anything but `owner` has used the environments since."""
        paused = env._paused(self._layout.members)
        is_own = paused and any(x is owner for x in paused.owners)
        return paused if is_own and paused.acting.outputs == self._programs.acting.outputs else None

    def evolve(self, f: Callable[[Tree, Layout], Tree]) -> np.ndarray:
        parents, was = AbstractEngine.evolve(self, f), self._programs
        self._programs = _programs_for(was.signature, self._lockstep)
        self._replaced = parents != np.indices(parents.shape)[-1]
        return parents

    def run(self, *, final: bool = False, keep_usable: bool = False) -> AbstractRun:
        episodes = self._episodes_of(self._mark, self._run.env)
        self._was_shown |= keep_usable
        run = AbstractEngine.run(self, final=final, keep_usable=keep_usable)
        if episodes is not None:
            episodes.owners.append(run._source.token)
        return run


def statistics_on_host(placed: Tree, env: GymnasiumEnv, layout: Layout) -> Statistics:
    """Those that a placed policy keeps for the wrappers of `env`, with one axis of members."""

    def flat(array: Array) -> np.ndarray:
        host = layout.to_host(array)
        return host.reshape(layout.members, *host.shape[len(layout.shape) :])

    kept = env_statistics_of(placed)
    return {name: jax.tree.map(flat, kept[name]) for name in kept.keys() & env._statistics_shapes}


def _quietly(f: Callable[..., Tree], *args: Tree) -> Tree:
    """Packing donates for the large arrays' sake, and JAX would warn about the small ones."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        return f(*args)


def _example(spaces: Spaces, outputs: Tree, steps: int) -> Tree:
    """Zeros with the shapes of one member's result of `Episodes.collect`."""
    one, envs = example_transition(spaces), len(jax.tree.leaves(outputs)[0])
    extras = jax.tree.map(lambda x: x[0], outputs[2])
    row = one.obs, one.action, one.reward, one.next_obs, one.terminated, one.truncated, extras
    row = jax.tree.map(lambda x: jnp.broadcast_to(x, (envs, steps, *x.shape)), row)
    return row, jnp.zeros(3, default_float())


@final
class HostSource(AbstractSource):
    """The episodes under way are kept with the environment, since they are no arrays.

    Attributes:
        token: Its identity tells the engine whether those episodes are this run's.
    """

    token: Float[Array, "*members envs"]
    engine = HostEngine

    def __init__(self, num_envs: int):
        self.token = jnp.zeros(num_envs, default_float())

    def collect(self, *_: object) -> NoReturn:
        raise TypeError(
            "A Gymnasium environment is stepped on the host, so its run has no pure `step`. Call "
            "`rl.train(run, run.steps_per_iteration)` instead."
        )

    def count_episodes(self, *_: object) -> NoReturn:
        self.collect()
