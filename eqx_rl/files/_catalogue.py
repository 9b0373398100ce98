"""The closed list of the classes and functions that a file can name, and reading their spelling.

A name is only ever looked up here: none is imported, and no text is evaluated.
"""

import ast
import collections
import contextlib
import functools
import inspect
import math
import operator
import re
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..core._data import Masked
from ..support._code import is_from
from ..support._functions import OptaxFunction
from ..support._tree import TreeDef, is_shaped
from ..support._types import Tree
from ._names import Outline, class_name, spell

_ACTIVATIONS = """celu elu gelu hard_sigmoid hard_silu hard_tanh identity leaky_relu log_sigmoid
mish relu relu6 selu sigmoid silu soft_sign softplus squareplus tanh""".split()  # noqa: SIM905
_ELEMENTWISE = "abs cos exp log1p sign sin square".split()  # noqa: SIM905
_OPTIMIZERS = """adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad lamb
lars lion novograd radam rmsprop rprop sgd sign_sgd yogi""".split()  # noqa: SIM905
_LAYERS = """Conv Conv1d Conv2d Conv3d Dropout Embedding GRUCell Identity Lambda LayerNorm Linear
LSTMCell MLP RMSNorm Sequential""".split()  # noqa: SIM905
_DTYPES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 bfloat16 float16 float32
float64""".split()  # noqa: SIM905
_CONSTANTS = {"None": None, "True": True, "False": False, "inf": math.inf, "nan": math.nan}
_TOKEN = re.compile(
    r"""\s*+('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d[\d.]*+(?:e[-+]?\d+)?|-?\w+|.)""", re.DOTALL
)
_DEEPEST = 32


class UnknownNameError(ValueError):
    """A spelling names something that is not in the catalogue."""


@functools.cache
def classes() -> dict[str, list[type]]:
    """By name: the library's own modules, and the common layers of Equinox."""
    ours = []
    waiting = [eqx.Module]
    while waiting:
        subclasses = [x for x in waiting.pop().__subclasses__() if x not in ours]
        subclasses = [x for x in subclasses if is_from(x, "eqx_rl")]
        ours += subclasses
        waiting += subclasses
    by_name: dict[str, list[type]] = {}
    for kind in [*ours, *(getattr(eqx.nn, name) for name in _LAYERS)]:
        if not inspect.isabstract(kind):
            by_name.setdefault(class_name(kind), []).append(kind)
    return by_name


@functools.cache
def _named_values() -> dict[str, Tree]:
    owners = (jax.nn, _ACTIVATIONS), (jnp, _ELEMENTWISE), (optax, _OPTIMIZERS)
    functions = [getattr(owner, name) for owner, names in owners for name in names]
    functions.append(inspect.signature(eqx.nn.MLP.__init__).parameters["final_activation"].default)
    dtypes = {name: jnp.dtype(name) for name in _DTYPES}
    return {spell(f): f for f in functions} | dtypes | _CONSTANTS | {"-inf": -math.inf}


def parse(text: str) -> Tree:
    """The inverse of `spell`, with a tuple for any sequence."""
    tokens = collections.deque(_TOKEN.findall(text))
    try:
        value = _parse(tokens, 0)
    except (IndexError, SyntaxError, TypeError, ValueError) as error:
        raise UnknownNameError(text) from error
    if tokens:
        raise UnknownNameError(text)
    return value


def _parse(tokens: collections.deque[str], depth: int) -> Tree:
    if depth > _DEEPEST:
        raise ValueError("It is nested too deep.")

    def item() -> Tree:
        return _parse(tokens, depth + 1)

    def pair(key: Callable[[], Tree]) -> tuple[Tree, Tree]:
        name = key()
        tokens.popleft()  # A colon, or an equals sign.
        return name, item()

    def until(closing: str, read: Callable[[], Tree]) -> list[Tree]:
        items = []
        while tokens[0] != closing:
            items.append(read())
            if tokens[0] != closing and tokens.popleft() != ",":
                raise ValueError("A comma is missing.")
        tokens.popleft()
        return items

    token = tokens.popleft()
    if token == "(":
        return tuple(until(")", item))
    if token == "{":
        return dict(until("}", lambda: pair(item)))
    if token[0] in "'\"":
        return ast.literal_eval(token)  # One string, with its escapes.
    if token.lstrip("-")[:1].isdigit():
        if token.lstrip("-").isdigit():
            return int(token)
        return float(token)
    if token == "partial":
        function, args, keywords = item()
        return functools.partial(function, *args, **keywords)
    if token == "Masked" and tokens.popleft() == "(":
        return Masked(**dict(until(")", lambda: pair(tokens.popleft))))
    if token in _DTYPES and tokens and tokens[0] == "[":
        tokens.popleft()
        return jax.ShapeDtypeStruct(tuple(map(operator.index, until("]", item))), jnp.dtype(token))
    if token not in _named_values():
        raise ValueError("It is not in the catalogue.")
    return _named_values()[token]


def impostors(tree: Outline) -> list[str]:
    """The names at which the catalogue would give another thing than `tree` has, if it gave any.

    A user's own `adam` or `MLP` is spelled as ours is.
    """
    others = {name: x for name, x in tree.leaves.items() if not (is_shaped(x) or np.isscalar(x))}
    names = []
    for name, value in (tree.objects | others).items():
        text = tree.static[name] if name in tree.static else spell(value)
        if isinstance(value, type) and text in classes():
            names += [name] * (value not in classes()[text])
            continue
        with contextlib.suppress(UnknownNameError):
            names += [name] * (not _is_same(_parse_known(text), value))
    return names


_parse_known = functools.lru_cache(1024)(parse)


def _is_same(parsed: Tree, value: Tree) -> bool:
    if isinstance(value, TreeDef):
        return TreeDef(jax.tree.structure(parsed)) == value
    if isinstance(value, OptaxFunction):
        return _is_same(parsed, value.function)
    if isinstance(value, functools.partial) and isinstance(parsed, functools.partial):
        parsed, value = ((x.func, x.args, x.keywords) for x in (parsed, value))
    if isinstance(parsed, tuple) and isinstance(value, tuple):
        return all(map(_is_same, parsed, value))
    if isinstance(parsed, dict) and type(value) is dict:
        return all(_is_same(x, value.get(key)) for key, x in parsed.items())
    return parsed is value or bool(parsed == value)
