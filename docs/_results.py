"""Puts the pages of `benchmarks/results` into the site, under `results/`."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_FOLDER = Path(__file__).parent.parent / "benchmarks" / "results"


def on_files(files: Files, config: MkDocsConfig) -> None:
    for path in [*_FOLDER.glob("*.md"), *_FOLDER.glob("*.png")]:
        files.append(File.generated(config, f"results/{path.name}", abs_src_path=str(path)))


def on_page_markdown(markdown: str, **_: object) -> str:
    return markdown.replace("../benchmarks/results/", "results/").replace("](../../docs/", "](../")
