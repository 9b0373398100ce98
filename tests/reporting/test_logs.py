"""A logger never loses or merges rows, whatever it finds at its path."""

import csv
import shutil
import struct

import equinox as eqx
import jax.numpy as jnp
import pandas
import pytest
from tensorboardX.proto.event_pb2 import Event, SessionLog

import eqx_rl as rl
from eqx_rl.runs import _engine
from eqx_rl.training import _callbacks
from eqx_rl.training._history import columns_of, from_columns

from ..helpers import dqn_run, keys, train
from .test_reporting import history_of, swept

pytestmark = pytest.mark.filterwarnings("error:.*is kept as")


@pytest.fixture(scope="module")
def runs():
    return eqx.filter_vmap(dqn_run)(keys(2))


def grow(logger, history, start=1):
    for n in range(start, history.steps.shape[-1] + 1):
        logger(None, from_columns({name: x[..., :n] for name, x in columns_of(history).items()}))


def logged(path):
    """The steps of each member in a CSV file, or in a folder of events."""
    if path.is_dir():
        return [steps_in(run) for run in sorted(path.iterdir()) if "earlier" not in run.name]
    rows = [(int(row["member"]), int(row["steps"])) for row in rows_of(path)]
    return [[steps for m, steps in rows if m == member] for member in sorted(dict(rows))]


def steps_in(run):
    return [e.step for x in sorted(run.glob("events*")) for e in events_in(x) if e.summary.value]


def kept(path):
    """The same for what was set aside."""
    if path.is_dir():
        return [steps_in(run) for run in sorted(path.glob("*.earlier-1"))]
    return logged(path.with_stem("log.earlier-1"))


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_the_csv_file_is_the_pandas_table(tmp_path):
    path, history, labels = tmp_path / "new" / "log.csv", swept(rate=[0.1, 0.2]), {"shift": -1.5}
    grow(rl.CSVLogger(path, labels=labels), history)
    written = pandas.read_csv(path).sort_values(["member", "steps"], ignore_index=True)
    pandas.testing.assert_frame_equal(written, history.to_pandas(labels))


def test_labels_stay_text_in_a_spreadsheet(tmp_path):
    risky = ["=1+1", "+a", "-a", "@SUM(A1)", " =a", "\t=a", "007", "1e5", "3/4", "SEPT2", "TRUE"]
    plain = ["dqn", "64x64", 'a,"b"\n=c', "größe", "run-1", "may", ""]
    logger = rl.CSVLogger(tmp_path / "log.csv", labels={"=name": risky + plain})
    logger(None, history_of((len(risky + plain),), [10]))
    written = [row["'=name"] for row in rows_of(tmp_path / "log.csv")]
    assert written == ["'" + label for label in risky] + plain


def test_the_csv_file_has_each_row_once_after_a_resume_a_further_call_or_a_new_start(tmp_path):
    path = tmp_path / "log.csv"
    steps = lambda: [int(row["steps"]) for row in rows_of(path)]  # noqa: E731
    grow(rl.CSVLogger(path), history_of())
    grow(logger := rl.CSVLogger(path), history_of(steps=[10, 20, 30, 40]), start=2)
    assert steps() == [10, 10, 20, 20, 30, 30, 40, 40]
    path.write_bytes(path.read_bytes() + b"0,4")
    grow(logger, history_of(steps=[50]))
    assert steps() == [10, 10, 20, 20, 30, 30, 40, 40, 50, 50]
    with pytest.warns(UserWarning, match="is kept as log.earlier"):
        grow(logger, history_of(steps=[5]))
    assert steps() == [5, 5] and kept(path) == [[10, 20, 30, 40, 50]] * 2


def test_a_file_that_is_not_its_log_is_left_alone(tmp_path):
    for content in [b"name,age\nAda,36\n", b"no line end", b"\xff\0" * 10**5 + b"\n"]:
        (path := tmp_path / "data.csv").write_bytes(content)
        with pytest.raises(FileExistsError, match="name another file"):
            rl.CSVLogger(path)(None, history_of())
        assert path.read_bytes() == content


def events_in(path):
    data = path.read_bytes()
    while data:
        (length,) = struct.unpack_from("<Q", data)
        yield Event.FromString(data[12 : 12 + length])
        data = data[16 + length :]


def test_tensorboard_gets_a_run_for_each_member(tmp_path):
    labels = {"name": ["a", "../b"]}
    grow(rl.TensorBoardLogger(tmp_path, labels=labels), history_of(steps=[10, 20]))
    grow(rl.TensorBoardLogger(tmp_path, labels=labels), history_of(), start=2)
    runs = sorted(tmp_path.iterdir())
    assert [run.name for run in runs] == ["member-0,name=a", "member-1,name=.._b"]
    (resumed,) = runs[1].glob("events*")
    version, restart, *records = events_in(resumed)
    assert version.file_version == "brain.Event:2"
    assert (restart.session_log.status, restart.step) == (SessionLog.START, 0)
    scalars = {e.step: {x.tag: x.simple_value for x in e.summary.value} for e in records}
    assert [scalars[step]["episode_return"] for step in (10, 20, 30)] == [110, 120, 130]
    assert len(records) == 3 and "loss" not in scalars[10]
    assert scalars[20]["loss"] == pytest.approx(0.05)


def test_a_setting_with_the_name_of_a_metric_does_not_hide_its_curve(tmp_path):
    grow(rl.TensorBoardLogger(tmp_path), swept(loss=[7.0]))
    (path,) = (tmp_path / "member-0,loss=7.0").glob("events*")
    *_, last = events_in(path)
    scalars = {x.tag: x.simple_value for x in last.summary.value}
    assert scalars["loss"] == pytest.approx(1 / 30) and "settings.loss" not in scalars


@pytest.fixture(params=[rl.CSVLogger, rl.TensorBoardLogger])
def log(request, tmp_path):
    """Trains with a new logger on the same path each time, as separate scripts would."""

    def call(run, steps, records=2, **settings):
        return train(run, steps, records=records, callbacks=request.param(call.path), **settings)[0]

    call.path = tmp_path / "log.csv"
    return call


def test_a_fresh_run_sets_the_earlier_one_aside(runs, log):
    log(runs, 200, records=10)
    with pytest.warns(UserWarning, match="is kept as .*earlier-1"):
        log(runs, 2000, records=10)
    assert logged(log.path) == [list(range(200, 2001, 200))] * 2
    assert kept(log.path) == [list(range(20, 201, 20))] * 2


def test_a_run_goes_on_in_its_log_also_with_a_new_coefficient(runs, log):
    halved = eqx.tree_at(lambda run: run.agent.gamma, log(runs, 40), replace_fn=lambda x: x / 2)
    log(halved, 40)
    assert logged(log.path) == [[20, 40, 60, 80]] * 2


def test_another_run_at_the_same_steps_with_the_same_keys_does_not(runs, log):
    log(runs, 40)
    faster = eqx.tree_at(lambda run: run.agent.learning_rate, runs, jnp.full(2, 0.1, jnp.float32))
    with pytest.warns(UserWarning, match="is kept as"):
        log(train(faster, 40)[0], 40)
    assert logged(log.path) == [[60, 80]] * 2 and kept(log.path) == [[20, 40]] * 2


def test_going_back_to_an_earlier_state_keeps_the_branch_that_is_left(runs, log):
    log(earlier := log(runs, 40), 40)
    with pytest.warns(UserWarning, match="is kept as"):
        log(earlier, 8)
    assert logged(log.path) == [[20, 40, 44, 48]] * 2 and kept(log.path) == [[20, 40, 60, 80]] * 2


def test_a_script_of_two_calls_is_run_again_with_more_steps(runs, log, tmp_path):
    for steps, records in [(40, 2), (80, 4)]:
        first = log(runs, 40, checkpoints=rl.Checkpoints(tmp_path / "first"))
        log(first, steps, records, checkpoints=rl.Checkpoints(tmp_path / "second"))
    assert logged(log.path) == [[20, 40, 60, 80, 100, 120]] * 2


def test_one_member_goes_on_under_its_own_number(runs, tmp_path):
    path = tmp_path / "log.csv"
    trained, _ = train(runs, 40, records=2, callbacks=rl.CSVLogger(path))
    train(rl.member(trained, 1), 40, records=2, callbacks=rl.CSVLogger(path))
    assert logged(path) == [[20, 40], [20, 40, 60, 80]]


def test_in_tensorboard_it_hides_no_other_member(runs, tmp_path):
    trained, _ = train(runs, 40, records=2, callbacks=rl.TensorBoardLogger(tmp_path))
    with pytest.warns(UserWarning, match="member-0.earlier-1"):
        train(rl.member(trained, 1), 40, records=2, callbacks=rl.TensorBoardLogger(tmp_path))
    assert logged(tmp_path) == [[60, 80], [20, 40]] and kept(tmp_path) == [[20, 40]]


RESAVED = {
    "no final newline": lambda text: text.rstrip(),
    "other line ends": lambda text: text.replace("\r\n", "\n"),
    "whole numbers as floats": lambda text: text.replace("\n0,", "\n0.0,"),
    "thousands": lambda text: text.replace(",1000,", ',"1,000",'),
    "semicolons and a title": lambda text: "My run\r\n" + text.replace(",", ";").upper(),
}


@pytest.mark.parametrize("name", RESAVED)
def test_a_log_that_was_saved_again_goes_on_as_a_clean_one(runs, tmp_path, name, recwarn):
    path, clean = tmp_path / "log.csv", tmp_path / "clean.csv"
    loggers = lambda: [rl.CSVLogger(path), rl.CSVLogger(clean)]  # noqa: E731
    trained, _ = train(runs, 1000, records=2, callbacks=loggers())
    path.write_bytes(resaved := RESAVED[name](path.read_bytes().decode()).encode())
    train(trained, 8, callbacks=loggers())
    assert path.read_bytes() == clean.read_bytes() and logged(path)[0] == [500, 1000, 1004, 1008]
    copies = [copy.read_bytes() for copy in tmp_path.glob("log.earlier-*")]
    assert copies == ([] if "line" in name else [resaved]) and len(recwarn) == len(copies)


def test_a_log_that_is_edited_or_deleted_in_mid_run_is_written_again(runs, tmp_path):
    def meddle(run, history):
        if history.steps.shape[1] == 1:
            path.unlink()
        if history.steps.shape[1] == 2:
            path.write_text("my notes")

    path = tmp_path / "log.csv"
    with pytest.warns(UserWarning, match="was edited"):
        train(runs, 12, callbacks=[rl.CSVLogger(path), meddle])
    assert logged(path) == [[4, 8, 12]] * 2
    assert (tmp_path / "log.earlier-1.csv").read_text() == "my notes"


def test_a_log_without_a_ledger_goes_on_only_from_its_very_steps(runs, tmp_path):
    first, same, later = (tmp_path / name / "log.csv" for name in "abc")
    trained, _ = train(runs, 40, records=2, callbacks=rl.CSVLogger(first))
    for path in (same, later):
        path.parent.mkdir()
        shutil.copy(first, path)
    trained, _ = train(trained, 4, callbacks=rl.CSVLogger(same))
    with pytest.warns(UserWarning, match="is kept as"):
        train(trained, 4, callbacks=rl.CSVLogger(later))
    assert logged(same) == [[20, 40, 44]] * 2
    assert logged(later) == [[48]] * 2 and kept(later) == [[20, 40]] * 2


def test_records_that_wait_to_be_written_outlive_the_run(runs, tmp_path, monkeypatch):
    path, advance, seen = tmp_path / "log.csv", _engine.Engine.advance_through, []

    def failing_advance(engine, *args):
        if engine.iterations == 3:
            seen.extend(logged(path))
            engine.whole = False
            raise RuntimeError("on the device")
        advance(engine, *args)

    monkeypatch.setattr(_callbacks, "_LOGGING_SECONDS", 1e9)
    monkeypatch.setattr(_engine.Engine, "most_records", 1)
    monkeypatch.setattr(_engine.Engine, "advance_through", failing_advance)
    with pytest.raises(RuntimeError, match="on the device"):
        train(runs, 40, records=10, callbacks=[rl.CSVLogger(path)])
    assert seen == [[4]] * 2 and logged(path) == [[4, 8, 12]] * 2
