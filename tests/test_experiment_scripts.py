import json
import os
import re

import pytest

from .helpers import QUICK, ROOT, python


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGKILL")
@pytest.mark.slow
def test_a_process_killed_in_a_write_resumes_to_the_same_bits():
    command = "-m", "studies.kill_and_resume", "--kills=1", "--steps=4000"
    output = python(*command, cwd=ROOT / "benchmarks", JAX_PLATFORMS="cpu", **QUICK)
    assert re.search(r"1 kills.*Resumed at steps \[[1-9]\d*\].*the same bits", output)


def test_the_count_of_kernels_follows_loops_and_branches(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from gpu.offline import launches

    def computation(head, *lines):
        return "\n".join([f"{head} (p: f32[]) -> f32[] {{", *(f"  %{x}" for x in lines), "}\n"])

    kernel, known = "= f32[2]{0} fusion(%p), kind=kLoop", '{"known_trip_count":{"n":"5"}}'
    text = computation("%one", "p = f32[] parameter(0)", f"a {kernel}")
    text += computation("%two", f"b {kernel}", "c = f32[] copy(%b)", "d = f32[] bitcast(%c)")
    text += computation(
        "%step",
        f"e = (f32[], s32[]) while(%p), condition=%one, body=%two, backend_config={known}",
        "f = (f32[]) while(%e), condition=%two, body=%one",
        "g = f32[] conditional(%f), branch_computations={%one, %two}",
    )
    text += computation("ENTRY %main", f"h {kernel}", "i = f32[] while(%h), body=%step")
    found = launches(text)
    assert (found.kernels.total(), found.open_loops) == (5 * 2 + 1 + 2, 1)


def test_the_report_card_scores_the_median_of_the_peers_seeds_that_have_ended(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from card.page import page

    # On CartPole random play has 22, and the reference is 500.
    saved = {
        "ours.dqn.CartPole-v1": {"returns": [500, 261, float("nan"), 261]},
        "peer.dqn.CartPole-v1.3": {"returns": [500]},
        "peer.dqn.CartPole-v1.0": {"returns": [22]},
        "peer.dqn.CartPole-v1.1": {"returns": [22]},
    }
    row = "| CartPole-v1 | 100,000 | 0.50 | 500, 261, nan, 261 | 0.00 (3 of 4) | 22, 22, 500 |"
    assert row in page(saved)


def test_the_manuals_report_card_is_that_of_the_saved_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from card.page import page

    saved = json.loads((ROOT / "benchmarks" / "results" / "report-card.json").read_text())
    assert (ROOT / "docs" / "report-card.md").read_text() == page(saved)
