"""Two real processes, of two devices each, under a coordinator on the loopback interface."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import eqx_rl as rl

from .. import two_processes
from ..helpers import QUICK, ROOT, assert_close, train

pytestmark = pytest.mark.skipif(os.name == "nt", reason="JAX has no collectives on Windows")


SCRIPT = """
import sys, jax, eqx_rl as rl
address, number, folder = sys.argv[1:]
rl.use_cpu_cores(2)
jax.distributed.initialize(address, 2, int(number), coordinator_bind_address=address)
from tests.two_processes import main
main(folder)
"""


def launch(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | QUICK | {"JAX_PLATFORMS": "cpu", "no_grpc_proxy": "127.0.0.1"}
    logs, processes = [folder / f"{i}.log" for i in range(2)], []
    try:
        for i, log in enumerate(logs):
            with log.open("w") as file:
                command = [sys.executable, "-c", SCRIPT, address, str(i), folder]
                streams = {"stdout": file, "stderr": file}
                processes.append(subprocess.Popen(command, cwd=ROOT, env=environment, **streams))
        codes = [process.wait(timeout=900) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert codes == [0, 0], "\n".join(log.read_text() for log in logs)
    return [json.loads((folder / f"{i}.json").read_text()) for i in range(2)]


@pytest.mark.slow
def test_two_processes_do_what_one_does(tmp_path):
    first, second = launch(tmp_path)
    assert (first.pop("members"), second.pop("members")) == ([0, 1], [2, 3])
    own, other = first.pop("errors"), second.pop("errors")
    assert "is a folder" in own["save"] and "Saving failed in process 0" in other["save"]
    assert "failed in process 1" in own["callback"] and "only here" in other["callback"]
    assert "train a multiple of 4" in own["uneven"] and own["uneven"] == other["uneven"]
    assert first == second and first["resumed to the same bits"] and first["loaded the same bits"]
    assert first["stopped at"] == 20 and 20 <= first["interrupted at"] < 1000

    runs, history = train(two_processes.population(), 120, **two_processes.options())
    assert_close(rl.load(tmp_path / "runs.safetensors", runs), runs)
    assert first["last reward"] == runs.env.reward[3]
    assert first["parent"] == history.parent.tolist() != [[i] * 3 for i in range(4)]
    np.testing.assert_allclose(first["evaluation"], history.evaluation)
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 1 + 4 * 3
    assert first["swept"] == [[0.125, 0.125], [0.25, 0.25], [0.5, 0.5]]

    for devices, run in two_processes.large_agents().items():
        assert_close(rl.load(tmp_path / f"on {devices}.safetensors", run), train(run, 48)[0])

    # Their checkpoints, from four devices, go on here.
    checkpoints, options = rl.Checkpoints(tmp_path / "checkpoints"), two_processes.options()
    resumed, longer = train(two_processes.population(), 140, checkpoints=checkpoints, **options)
    assert longer.steps[0].tolist() == [40, 80, 120, 140]
    assert_close(resumed, train(runs, 20, **options)[0])
