"""An agent's greedy step as a bare program: arrays in, arrays out, and the weights as constants."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import final

import jax
import jax.numpy as jnp
import jax.random as jr
from jax.extend.core import Jaxpr, Literal
from jax.interpreters import partial_eval
from jaxtyping import Array

from ..backend._kernels import tracing_for
from ..backend._processes import to_local
from ..core._divergence import has_diverged
from ..core._policy import AbstractPolicy, Memory
from ..core._spaces import Space, zeros
from ..support._tracing import is_traced, unused_inputs
from ..support._tree import as_arrays, map_arrays, select, to_one_device
from ..support._types import Key, Obs, Tree
from ..teams._teams import Teams

# By primitive, the parameter with the function that it calls.
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_vmap_call": "call"}
_CALLS |= dict.fromkeys(["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr")
_IDENTITIES = "optimization_barrier", "stop_gradient"


@final
@dataclasses.dataclass(frozen=True)
class Greedy:
    """`batched(obs) -> action`, or with a memory `batched(obs, memory) -> (action, memory)`.

    Attributes:
        inputs: The shapes of its arguments for one sample, as plain dicts and tuples. A memory is
            a tuple of arrays, whose zeros begin an episode.
        outputs: Likewise.
        integer_keys: The path of each key of the action that is an integer, and is text here.
    """

    inputs: tuple[Tree, ...]
    outputs: Tree
    integer_keys: list[list[str]]
    _jaxpr: Jaxpr
    _consts: Sequence[Array]

    @staticmethod
    def of(policy: AbstractPolicy, observation_space: Space) -> "Greedy":
        policy = map_arrays(lambda x: to_one_device(to_local(x)), policy)
        if has_diverged(policy):
            raise ValueError("This agent has diverged, so it is not exported: take a checkpoint's.")
        with tracing_for("cpu"), jax.default_matmul_precision("highest"):
            obs = _example_obs(policy, observation_space)
            step, inputs = _plain_step(policy, obs)
            keys = _integer_keys(policy, obs)
            traced, outputs = jax.make_jaxpr(step, return_shape=True)(jr.key(0), *inputs)
            flat = jax.make_jaxpr(lambda *xs: _inline(traced.jaxpr, traced.consts, *xs))
            traced = flat(jr.key(0), *jax.tree.leaves(inputs))
        kept = [False] + [True] * (len(traced.in_avals) - 1)
        jaxpr, used = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), kept)
        if used[0] or jaxpr.effects:
            raise TypeError(
                f"{type(policy).__name__} draws random numbers or calls back to Python even with "
                "`explore=False`, as a planner does, so it cannot be exported. Export an actor "
                "that `rl.BC` has cloned from it."
            )
        return Greedy(jax.eval_shape(lambda: inputs), outputs, keys, jaxpr, traced.consts)

    def computes_in(self, dtype: Tree) -> bool:
        return any(x.aval.dtype == dtype for equation in self._jaxpr.eqns for x in equation.outvars)  # pyright: ignore

    def batched(self, *inputs: Tree) -> Tree:
        one = lambda *xs: _inline(self._jaxpr, self._consts, *xs)  # noqa: E731
        return jax.tree.structure(self.outputs).unflatten(jax.vmap(one)(*jax.tree.leaves(inputs)))


def plain(tree: Tree) -> Tree:
    """`tree` in dicts and tuples alone, which any program can build. `Masked` becomes a dict."""
    if tree is None or jax.tree_util.all_leaves([tree]):
        return tree
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda x: x is not tree)
    if isinstance(tree, tuple | list):
        return tuple(plain(x) for _, x in children)
    return {jax.tree_util.keystr(path, simple=True): plain(x) for path, x in children}


def _integer_keys(policy: AbstractPolicy, obs: Obs) -> list[list[str]]:
    def act(key: Key) -> Tree:
        return as_arrays(policy.step(obs, policy.start(key=key), key=key, explore=False)[0])

    paths = {
        tuple(jax.tree_util.keystr((x,), simple=True) for x in path[: i + 1])
        for path, _ in jax.tree.leaves_with_path(jax.eval_shape(act, jr.key(0)))
        for i, entry in enumerate(path)
        if isinstance(entry, jax.tree_util.DictKey) and isinstance(entry.key, int)
    }
    return sorted(map(list, paths))


def _from_plain(given: Tree, like: Tree) -> Tree:
    structure = jax.tree.structure(like)
    places = jax.tree.leaves(plain(structure.unflatten(range(structure.num_leaves))))
    leaves = dict(zip(places, jax.tree.leaves(given)))
    return structure.unflatten(leaves[i] for i in sorted(leaves))


def _example_obs(policy: AbstractPolicy, space: Space) -> Obs:
    def for_team(team: AbstractPolicy, space: Space) -> Obs:
        return jax.tree.map(
            lambda x: jnp.broadcast_to(x, team.needs.agents + x.shape), zeros(space)
        )

    if isinstance(policy, Teams) and isinstance(space, Mapping):
        policy.check_sides(space)
        return {side: for_team(team, space[side]) for side, team in policy.teams.items()}
    return for_team(policy, space)


def _plain_step(policy: AbstractPolicy, obs: Obs) -> tuple[Callable[..., Tree], tuple[Tree, ...]]:
    """`step(key, *inputs)` as `Greedy` describes it, and zeros for its inputs."""
    first, structure = jax.tree.flatten(as_arrays(policy.start(key=jr.key(0))))

    def act(key: Key, seen: Obs, memory: Memory = None) -> tuple[Tree, tuple[Array, ...]]:
        if memory is None:
            memory = policy.start(key=key)
        else:
            memory = structure.unflatten(memory)
        action, memory, _ = policy.step(_from_plain(seen, obs), memory, key=key, explore=False)
        return plain(as_arrays(action)), tuple(jax.tree.leaves(as_arrays(memory)))

    named = {f"{i:06d}": x for i, x in enumerate(first)}
    if len(unused_inputs(lambda x: act(jr.key(0), plain(obs), list(x.values()))[0], named)) == len(
        first
    ):
        return lambda key, seen: act(key, seen)[0], (plain(obs),)
    blank = tuple(map(jnp.zeros_like, first))
    if not any(x.any() for x in first) and unused_inputs(
        lambda x: policy.start(**x), {"key": jr.key(0)}
    ):
        return act, (plain(obs), blank)

    def act_with_flag(key: Key, seen: Obs, memory: Memory) -> Tree:
        start = jax.tree.leaves(as_arrays(policy.start(key=key)))
        action, new = act(key, seen, select(memory[-1], list(memory[:-1]), start))
        return action, (*new, jnp.array(True))

    return act_with_flag, (plain(obs), (*blank, jnp.array(False)))


def _inline(jaxpr: Jaxpr, consts: Sequence[Tree], *args: Tree) -> list[Tree]:
    """Evaluates `jaxpr` without its nested calls, and computes now what depends on weights alone.

    That leaves a converter only ordinary operations: no custom gradients, and no casts of bits.
    """
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: Tree) -> Tree:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        inputs = list(map(read, equation.invars))
        primitive = equation.primitive
        if primitive.name in _IDENTITIES:
            outputs = inputs
        elif primitive.name in _CALLS:
            inner = equation.params[_CALLS[primitive.name]]
            if isinstance(inner, Jaxpr):
                parts = (inner, ())
            else:
                parts = (inner.jaxpr, inner.consts)
            outputs = _inline(*parts, *inputs)
        else:
            is_known = not is_traced(inputs) and not equation.effects
            with jax.ensure_compile_time_eval() if is_known else contextlib.nullcontext():
                outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
            if not primitive.multiple_results:
                outputs = [outputs]
        values.update(zip(equation.outvars, outputs))
    return list(map(read, jaxpr.outvars))
