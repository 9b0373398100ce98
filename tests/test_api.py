"""The public names and signatures, which no release may take away.

After adding one, run `python -m tests.test_api`. It only ever adds lines to `api.txt`.
"""

import dataclasses
import inspect
import sys
from pathlib import Path
from unittest import mock

import equinox as eqx
import jax.random as jr

import eqx_rl as rl

PINNED = Path(__file__).with_name("api.txt")


def parameters(name, function):
    """A line for each parameter, so that a new keyword changes no other line."""
    found = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in found if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    yield f"{name} needs ({', '.join(required)})"
    for i, p in enumerate(found):
        place = f"{i}:" if p.kind is p.POSITIONAL_OR_KEYWORD else "**" * (p.kind is p.VAR_KEYWORD)
        shown = p.default is not p.empty
        default = f"={getattr(p.default, '__name__', None) or repr(p.default)}" if shown else ""
        yield f"{name} takes {place}{p.name}{default}"


def members(name, cls):
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for member in sorted({*dir(cls), *fields} - set(dir(eqx.Module)) - {"__init__"}):
        if member.startswith("_") and member != "__call__":
            continue
        value = inspect.getattr_static(cls, member, None)
        if (
            member in fields
            or isinstance(value, property)
            or not callable(getattr(cls, member, None))
        ):
            yield f"{name} has {member}"
        else:
            yield from parameters(f"{name}.{member}", getattr(cls, member))


def public(module):
    named = inspect.getmembers(module, lambda x: not inspect.ismodule(x))
    return {name: x for name, x in named if not name.startswith("_")}


def results(cls=eqx.Module):
    """The classes that users never name, but whose instances they are given."""
    found = {sub for child in cls.__subclasses__() for sub in (child, *results(child))}
    ours = [x for x in found if x.__module__.startswith("eqx_rl.") and not inspect.isabstract(x)]
    named = ("Info", "NStep", "Plan", "Report", "Result")
    return sorted((x for x in ours if x.__name__.endswith(named)), key=lambda x: x.__name__)


def surface():
    for name, x in public(rl).items():
        if inspect.isclass(x):
            if inspect.isabstract(x):
                owed = sorted({*x.__abstractmethods__, *x.__abstractvars__})
                yield f"{name} is subclassed with ({', '.join(owed)})"
            else:
                yield from parameters(name, x.__init__)
            yield from members(name, x)
        else:
            yield from parameters(name, x)
    for cls in results():
        yield from members(f"returned {cls.__name__}", cls)
    for name, preset in public(rl.presets).items():
        yield from parameters(f"presets.{name}", preset)
    for name in ("redq", "droq"):  # They set keywords of `sac`, which no signature shows.
        with mock.patch.object(sys.modules[rl.presets.sac.__module__], "sac") as sac:
            getattr(rl.presets, name)(None, key=jr.key(0))
        fixed = {k: x for k, x in sac.call_args.kwargs.items() if k != "key"}
        yield from (f"presets.{name} sets {k}={x!r}" for k, x in fixed.items())


def test_nothing_that_was_public_has_changed(without_type_checks):
    assert sorted(set(PINNED.read_text().splitlines()) - set(surface())) == []


def test_nothing_has_become_public_by_accident(without_type_checks):
    assert sorted(set(surface()) - set(PINNED.read_text().splitlines())) == []


def test_every_public_name_has_a_docstring_of_its_own():
    for name, x in (public(rl) | public(rl.presets)).items():
        assert x.__doc__ and not x.__doc__.startswith(f"{name}("), name


if __name__ == "__main__":
    lines = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("".join(f"{line}\n" for line in dict.fromkeys([*lines, *surface()])))
