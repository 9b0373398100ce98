"""Scripts of an earlier release resume their checkpoints, and end as they did then."""

import json
import shutil

import numpy as np
import pytest

from .helpers import slow_for
from .trained import CHECKPOINT, FOLDER, rerun
from .trained.scripts import SCRIPTS

# These load as they did, but go on better: 16-bit weights no longer round their changes away.
CORRECTED = {"bfloat16"}
QUICK = {"dqn", "gymnasium", "ppo", "sweep"}  # The rest run with the slow tests.


def test_every_folder_has_a_script():
    assert {path.parent.name for path in FOLDER.glob("*/expected.json")} == SCRIPTS.keys()


@pytest.mark.filterwarnings("ignore:.*(is kept as|not normalised|may be an image)")
@pytest.mark.parametrize(
    "name",
    slow_for(SCRIPTS, lambda name: name not in QUICK),
)
def test_it_loads_acts_as_recorded_and_resumes(name, tmp_path):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    written = {path: path.stat().st_ino for path in folder.rglob(CHECKPOINT)}
    found = rerun(SCRIPTS[name], folder)
    # A script that started again would end alike, but would have written these anew.
    assert written and written == {path: path.stat().st_ino for path in written}
    for part, expected in json.loads((folder / "expected.json").read_text()).items():
        for key, numbers in expected.items():
            if name in CORRECTED and part != "loaded" and key not in ("steps", "episodes"):
                continue
            np.testing.assert_allclose(found[part][key], numbers, 1e-3, 1e-4, err_msg=key)
    if name == "dqn":
        assert (folder / "log.csv").read_text().count("\n") == 1 + 2 * 2
