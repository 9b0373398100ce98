import operator
import re

import pytest

import eqx_rl as rl

from .helpers import QUICK, ROOT, run_code

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    """The blocks marked `python`, which make one program. Fragments are marked `py`."""
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
@pytest.mark.slow
def test_snippets_run(page):
    environment = {} if page.name == "README.md" else QUICK
    assert run_code(snippets(page) + "\nprint('ran')", **environment).endswith("ran\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_names_exist(page):
    text = page.read_text()
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for name in re.findall(r"\brl\.((?:presets\.)?\w+)", text):
        assert callable(operator.attrgetter(name)(rl)) or name == "presets"
