"""Runs every snippet of the manual, and holds its names and its reference to the library."""

import inspect
import operator
import re
import subprocess
import textwrap
import traceback

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import eqx_rl as rl

from .helpers import ROOT
from .test_examples import as_script  # noqa: F401

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES += sorted(ROOT.glob("benchmarks/results/*.md"))
# Enough to pass the warm-up of the snippets' runs, and to reach a round of PBT.
MOST_STEPS = 1_100


def blocks(page):
    """The language, the text and the first line's number of each fenced block."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(r"^ *```(\w*)\n(.*?)^ *```$", text, re.DOTALL | re.MULTILINE)
    return [(block[1], block[2], text.count("\n", 0, block.start(2))) for block in found]


def with_blocks(language):
    return [page for page in PAGES if any(block[0] == language for block in blocks(page))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture
def briefly(monkeypatch, as_script):  # noqa: F811
    """Lets a snippet ask for a realistic number of steps, and for several machines."""
    train, sweep, tune, compare = rl.train, rl.sweep, rl.tune, rl.compare

    def short_train(run, steps, **settings):
        has_data = isinstance(run, rl.OfflineRun) or getattr(run, "data", None) is not None
        return train(run, min(steps, 10 if has_data else MOST_STEPS), **{"records": 3} | settings)

    def short_sweep(make, values, steps, **settings):
        return sweep(make, values, min(steps, MOST_STEPS), **{"records": 3} | settings)

    def short_tune(make, ranges, steps, **settings):
        return tune(make, ranges, min(steps, MOST_STEPS), **settings | {"trials": 4})

    def short_compare(methods, tasks, steps, **settings):
        few = {"seeds": 4, "records": 2}
        return compare(methods, tasks, min(steps, MOST_STEPS), **settings | few)

    monkeypatch.setattr(rl, "tune", short_tune)
    monkeypatch.setattr(rl, "compare", short_compare)
    monkeypatch.setattr(rl, "train", short_train)
    monkeypatch.setattr(rl, "sweep", short_sweep)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *args, **kwargs: None)


def assert_fails(code, names, heading, shown):
    """`code` raises the error that is `shown` below it, which the `heading` above it quotes."""
    with pytest.raises(Exception) as caught:
        exec(code, names)
    error = "".join(traceback.format_exception_only(caught.value))
    assert re.search(".*".join(map(re.escape, shown.strip().split("..."))), error, re.DOTALL), error
    assert re.findall("`(.*?)`", heading)[-1] in shown


@pytest.mark.parametrize("page", with_blocks("python"), ids=name_of)
@pytest.mark.usefixtures("briefly")
def test_snippets_run(page):
    """A page is one program. Those of the manual start from the quick start's imports."""
    names = {"__name__": "__main__"}
    if page.parent != ROOT:
        quick_start = blocks(ROOT / "docs" / "index.md")
        exec(next(text for language, text, _ in quick_start if language == "python"), names)
    lines, found = page.read_text(encoding="utf-8").splitlines(), blocks(page)
    for i, (language, text, line) in enumerate(found):
        if language != "python":
            continue
        code = compile("\n" * line + text, page, "exec")
        if text.startswith("# Fails"):
            heading = [x for x in lines[:line] if x.startswith("## ")][-1]
            assert_fails(code, names, heading, shown=found[i + 1][1])
        else:
            exec(code, names)


DOCUMENTED = {
    name: re.findall(r"```python\n(.*?)```", inspect.getdoc(value) or "", re.DOTALL)
    for name, value in vars(rl).items()
    if "```python" in (value.__doc__ or "")
}


@pytest.mark.parametrize("name", DOCUMENTED)
@pytest.mark.usefixtures("as_script")
def test_docstring_examples_run(name):
    names = {"eqx": eqx, "jax": jax, "jnp": jax.numpy, "jr": jax.random, "np": np, "optax": optax}
    names |= {"rl": rl, "key": jax.random.key(0), "env": rl.GymnaxEnv("CartPole-v1")}
    [example] = DOCUMENTED[name]
    assert f"rl.{name}" in example
    exec(textwrap.dedent(example), names)


def test_the_main_classes_have_examples():
    main = "DQN PPO SAC QNetwork ReplayBuffer OffPolicyRun OnPolicyRun GymnasiumEnv Learner train"
    assert set(main.split()) <= DOCUMENTED.keys()


def test_no_snippet_escapes_under_another_language():
    for page in PAGES:
        assert {block[0] for block in blocks(page)} <= {"python", "sh", "math", "text"}, page


def test_shell_snippets_parse():
    script = "".join(text for page in PAGES for kind, text, _ in blocks(page) if kind == "sh")
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_names_exist(page):
    text = page.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for name in re.findall(r"\bexamples/\w+\.py", text):
        assert (ROOT / name).exists(), name
    for name in re.findall(r"\brl\.((?:presets\.|toolkit\.)?\w+)", text):
        value = operator.attrgetter(name)(rl)
        assert callable(value) or value in (rl.presets, rl.toolkit, rl.typing)


def page_of(value):
    layer = value.__module__.split(".")[1]
    return "core" if layer in ("backend", "support") else layer


def test_the_reference_lists_every_public_name_once_on_the_page_of_its_layer():
    public = [
        ("toolkit" if module is rl.toolkit else page_of(value), f"{module.__name__}.{name}")
        for module in (rl, rl.presets, rl.toolkit)
        for name, value in vars(module).items()
        if callable(value) and not name.startswith("_")
    ]
    listed = [
        (page.stem, name)
        for page in PAGES
        for name in re.findall(r"^::: (\S+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    ]
    assert sorted(listed) == sorted(public)


def test_every_page_and_example_can_be_found():
    readme, site, start = (
        (ROOT / name).read_text(encoding="utf-8")
        for name in ("README.md", "mkdocs.yml", "docs/index.md")
    )
    for page in ROOT.glob("docs/**/*.md"):
        name, index = page.relative_to(ROOT / "docs").as_posix(), page.with_name("index.md")
        is_section = page.parent.name == "docs" or page == index
        listing, link = (readme, f"docs/{name}") if is_section else (index.read_text(), page.name)
        assert f"({link})" in listing and f" {name}\n" in site, name
    for example in ROOT.glob("examples/*.py"):
        assert f"`{example.name}`" in start
