import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from refbn import InputError, oracle
from tests.oracle.kernels import tiled

FIXTURE = Path(__file__).parents[1] / "fixtures/vectors_format_1"


def answer(folder, results, kernel, gradients=True):
    """What a program in another language does."""
    for case in json.loads((Path(folder) / "manifest.json").read_text())["cases"]:
        arrays = {name: np.load(Path(folder) / x["file"]) for name, x in case["inputs"].items()}
        d_out, target = arrays.pop("d_out"), Path(results) / case["name"]
        with np.errstate(all="ignore"):
            out, backward = kernel(**arrays, **case["options"])
            values = (out, *(backward(d_out) if gradients else ()))
        target.mkdir(parents=True, exist_ok=True)
        for name, value in zip(("out", "dq", "dk", "dv", "dbias"), values, strict=False):
            np.save(target / name, value)


@pytest.mark.slow
def test_end_to_end(run):
    assert run("vectors", "v", "--cases", 40, "--dtype", "float16", "--set", "grouped=true")[0] == 0
    answer("v", "good", tiled())
    status, out, _ = run("vectors", "v", "--judge", "good", "--json")
    assert (status, json.loads(out)["cases"], json.loads(out)["gradient_cases"]) == (0, 40, 40)
    answer("v", "forward", tiled("no delta"), gradients=False)
    assert "No gradients were checked" in run("vectors", "v", "--judge", "forward")[1]
    answer("v", "bad", tiled("heads tiled"))
    status, out, _ = run("vectors", "v", "--judge", "bad")
    assert status == 1
    assert "of 40 cases are wrong" in out
    assert "grouped heads are tiled" in out


def test_format_1_still_judges(tmp_path):
    answer(FIXTURE, tmp_path, tiled())
    assert oracle.judge_vectors(FIXTURE, tmp_path).results == ("out", "dq", "dk", "dv", "dbias")
    answer(FIXTURE, tmp_path, tiled("mask inverted"))
    with pytest.raises(oracle.CheckFailed, match="mask is inverted"):
        oracle.judge_vectors(FIXTURE, tmp_path)


def edit(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("r/case0001/out.npy", os.remove, "lacks 'case0001/out.npy'"),
        ("r/case0001/dk.npy", os.remove, "lacks 'case0001/dk.npy'"),
        ("r/case0001/out.npy", lambda p: p.write_bytes(p.read_bytes()[:-2]), "needs .* bytes"),
        ("r/case0001/out.npy", lambda p: p.write_text("1.0"), "not a .npy array"),
        ("r/case0001/out.npy", lambda p: np.save(p, np.array([{}])), "not plain numbers"),
        ("v/case0001/q.npy", lambda p: np.save(p, np.ones(7)), "not the manifest's"),
        ("v/manifest.json", os.remove, "cannot be read"),
        ("v/manifest.json", edit('"format": 1', '"format": 2'), "newer"),
        ("v/manifest.json", edit('"inputs"', '"in"'), "not a manifest"),
        ("v/manifest.json", edit("case0001/q", "../q"), "outside its folder"),
    ],
)
def test_damage_is_bad_input_and_never_a_pass(tmp_path, name, damage, message):
    shutil.copytree(FIXTURE, tmp_path / "v")
    answer(FIXTURE, tmp_path / "r", tiled())
    damage(tmp_path / name)
    with pytest.raises(InputError, match=message):
        oracle.judge_vectors(tmp_path / "v", tmp_path / "r")


def test_a_folder_is_written_whole_or_not_at_all(run, file):
    file("mine")
    assert "not an empty folder" in run("vectors", ".")[2]
    assert run("vectors", "v", "--set", "widths=[]")[0] == 2
    assert os.listdir() == ["input.txt"]
    os.mkdir("v")
    assert run("vectors", "v", "--cases", 1)[0] == 0
    assert sorted(os.listdir("v")) == ["case0000", "manifest.json"]
