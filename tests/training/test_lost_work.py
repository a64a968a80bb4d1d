"""Nothing replaces a run that is not finished, whether it has stopped or is still going on."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import refbn
from refbn import InputError, training
from tests.released import record
from tests.released.test_released import RELEASES


@pytest.fixture
def stopped(run):
    record.stop_run(path := Path("run.npz"), at=3)
    return path


def test_no_command_or_function_replaces_a_stopped_run(run, stopped):
    before, model = stopped.read_bytes(), refbn.load_model("chain")
    for command in ["export", "chain"], ["export", "--model", "chain"], ["forecast"]:
        status, _, err = run(*command, "-o", stopped)
        assert (status, "holds an unfinished run" in err) == (2, True)
    os.symlink(stopped, "rows.csv")
    for write in (
        lambda: refbn.save_model(model, stopped),
        lambda: refbn.export_model(model, stopped),
        lambda: training.save(stopped, {"w": np.ones(2)}),
        lambda: refbn.save_rows(model.graph, [], "rows.csv"),
    ):
        with pytest.raises(InputError, match="holds an unfinished run"):
            write()
    assert stopped.read_bytes() == before
    with pytest.warns(refbn.InputNotice, match="from step 3"):
        refbn.train(record.GRAPH, checkpoint=stopped, **record.RUN)
    refbn.save_model(model, stopped)  # it is finished now
    assert sorted(os.listdir()) == ["rows.csv", "run.npz"]


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_the_stopped_runs_of_each_release_are_kept_too(release, tmp_path):
    model = refbn.load_model("chain")
    refbn.save_model(model, shutil.copy(release / "finished.npz", tmp_path))
    with pytest.raises(InputError, match="holds an unfinished run"):
        refbn.save_model(model, shutil.copy(release / "unfinished.npz", tmp_path))


def test_a_run_that_has_saved_nothing_yet_keeps_other_threads_out(tmp_path):
    path, errors = tmp_path / "run.npz", []

    def intrude():
        for write in (
            lambda: refbn.train(record.GRAPH, checkpoint=path, **record.RUN),
            lambda: refbn.save_model(refbn.load_model("chain"), path),
        ):
            with pytest.raises(InputError) as caught:
                write()
            errors.append(str(caught.value))

    def progress(done, _):
        if done == 1:
            (thread := threading.Thread(target=intrude)).start()
            thread.join()

    refbn.train(record.GRAPH, checkpoint=path, progress=progress, **record.RUN)
    assert errors == [f"cannot write {path}: another run is writing it now"] * 2


@pytest.mark.slow
def test_a_second_process_is_refused_and_a_killed_one_leaves_no_lock(run):
    code = "import refbn; refbn.train(refbn.load_graph('[A]'), checkpoint='run.npz', "
    code += "progress=lambda *_: input('going\\n'))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as first:
        assert first.stdout.readline() == b"going\n"
        status, _, err = run("train", "[A]", "--steps", 2, "-o", "run.npz")
        first.kill()
    assert (status, "another run is writing it now" in err) == (2, True)
    assert run("train", "[A]", "--steps", 2, "-o", "run.npz")[0] == 0
    assert os.listdir() == ["run.npz"]
