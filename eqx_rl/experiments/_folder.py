"""The folder of a search or a comparison, which no other experiment may write to."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeAlias, final

from ..backend._processes import is_single_process
from ..files._checkpoints import Checkpoints
from ..files._describe import Description
from ..files._identity import Identity, describe_change
from ..files._save import PathLike, as_path
from ..files._table import Difference
from ..files._tensors import RELEASE, VERSION, Json, write_atomically

Runs: TypeAlias = Mapping[str, tuple[Identity, str]]
"""By a name for messages, a run as it is built, and how the names of its files in `work/` start."""

_MANIFEST = "experiment.json"
_WORK = "work"
_SUFFIXES = ".json", ".safetensors"


@final
class Folder:
    """`experiment.json` says what is being run, and `work/` holds all that has been done for it.

    Args:
        path: The folder.
        kind: The function that owns it, `"tune"` or `"compare"`.
    """

    def __init__(self, path: PathLike, kind: str):
        self.path = as_path(path, "folder")
        self.work = self.path / _WORK
        self._kind = kind

    @contextlib.contextmanager
    def claimed(self, settings: Description, runs: Runs, notes: Json = None) -> Iterator[None]:
        """Locks the folder for an experiment, unless it holds another. One may gain `runs`.

        Args:
            settings: What the results depend on, beside the runs.
            runs: The runs that the experiment builds.
            notes: What `notes` is to return.
        """
        with Checkpoints(self.path)._locked():
            if (self.path / _MANIFEST).exists():
                self._check_is_same(settings, runs)
            elif self.work.exists():
                raise FileExistsError(
                    f"{self.path} has a folder `{_WORK}`, but no `{_MANIFEST}` to say what that is "
                    "from. Put the file back, or name another folder."
                )
            manifest = {"kind": self._kind, "version": VERSION, "release": RELEASE, "notes": notes}
            manifest["settings"] = settings
            manifest["runs"] = {name: [vars(x), stem] for name, (x, stem) in runs.items()}
            write_json(self.path / _MANIFEST, manifest)
            yield

    def notes(self) -> Json:
        return self._manifest()["notes"]

    def _manifest(self) -> Json:
        path = self.path / _MANIFEST
        if not path.exists():
            raise FileNotFoundError(f"There is no {path}: name a folder of `rl.{self._kind}`.")
        manifest = read_json(path, "kind", "version", "release", "settings", "runs", "notes")
        if manifest["kind"] != self._kind:
            raise ValueError(
                f"{self.path} is a folder of `rl.{manifest['kind']}`, not of `rl.{self._kind}`: "
                "name another."
            )
        if manifest["version"] > VERSION:
            raise ValueError(f"{self.path} is from eqx_rl {manifest['release']}: upgrade to that.")
        return manifest

    def _check_is_same(self, settings: Description, runs: Runs) -> None:
        manifest = self._manifest()
        files = [x for suffix in _SUFFIXES for x in self.work.rglob(f"*{suffix}")]
        begun = [path.relative_to(self.work).parts[0] for path in files]
        if not begun:  # Nothing can be lost, or mistaken for a result of this call.
            return
        held = manifest["settings"]
        if all(path.parent != self.work for path in files):
            # With only checkpoints so far, a `score` that has failed may still be mended.
            held = {name: x for name, x in held.items() if not name.startswith("score")}
        self._refuse("", list(Identity({}, held, {}).differences(Identity({}, settings, {}))))
        for name, (fields, stem) in manifest["runs"].items():
            if not any(file.startswith(stem) for file in begun):
                continue
            if name not in runs:
                raise self._another_experiment(f"it has {name}, which this call lacks")
            saved = Identity(**fields)
            given, _ = runs[name]
            differences = list(saved.differences(given))
            if manifest["release"] == RELEASE:  # In another, a class may have other fields.
                differences += _unshared_arrays(saved, given)
            self._refuse(f"for {name}, ", differences)

    def _refuse(self, where: str, differences: list[Difference]) -> None:
        if differences:
            # A digest of changed weights says less than the setting that changed them.
            plainest = min(differences, key=lambda difference: "SHA-" in difference[1])
            raise self._another_experiment(where + describe_change(plainest))

    def _another_experiment(self, cause: str) -> ValueError:
        return ValueError(
            f"{self.path} holds another experiment: {cause}. Nothing there has been changed. Call "
            f"`rl.{self._kind}` as before to resume, or name another folder."
        )


def _unshared_arrays(saved: Identity, given: Identity) -> list[Difference]:
    """The arrays that only one has, as when a number has become a schedule, or `None`."""

    def text(identity: Identity, name: str) -> str:
        value = identity.arrays.get(name) or identity.settings.get(name, "nothing")
        return value if isinstance(value, str) else ", ".join(value)

    names = sorted(saved.arrays.keys() ^ given.arrays.keys())
    return [(name, text(saved, name), text(given, name)) for name in names]


def check_single_process(function: str) -> None:
    if not is_single_process():
        raise RuntimeError(
            f"`{function}` uses the devices of one process. Run it without `jax.distributed`, or "
            "use `rl.sweep`, which spans several."
        )


def read_json(path: Path, *keys: str) -> Json:
    """A dict that has `keys`."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict) or not content.keys() >= set(keys):
        raise ValueError(f"{path} is damaged, or not ours. Restore it, or name another folder.")
    return content


def write_json(path: Path, content: Json) -> None:
    write_atomically(path, json.dumps(content, indent=1).encode())


def delete_checkpoints(checkpoints: Checkpoints | None) -> None:
    """For when the result that they led to is on disk."""
    if checkpoints is not None and checkpoints.folder.exists():
        shutil.rmtree(checkpoints.folder)
