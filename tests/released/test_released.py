"""Programs and files of each release keep working. record.py, run on it, wrote the fixtures."""

import functools
import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import refbn
from refbn import InputNotice, nn
from tests.archives import members
from tests.released import record

RELEASES = sorted((Path(__file__).parents[1] / "fixtures").glob("release_*"))
WITH_EXPORTS = [folder for folder in RELEASES if (folder / "export_trained.npz").exists()]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
numbers, json_keys, rows_written = map(
    functools.cache, (record.numbers, record.json_keys, record.rows_written)
)


def promised(release, part):
    return json.loads((release / "interface.json").read_text())[part]


def takes_every_call(new, old):
    """Old parameters keep their place, kind and default, and new ones are optional."""
    by_name, old_names = {p[0]: p for p in new}, {p[0] for p in old}
    positional = [[p[0] for p in each if p[1].startswith("POSITIONAL")] for each in (new, old)]
    return (
        positional[0][: len(positional[1])] == positional[1]
        and all(by_name.get(p[0], [])[: len(p)] == p for p in old)
        and all(len(p) == 3 or p[1].startswith("VAR") for p in new if p[0] not in old_names)
    )


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (lambda a, b=1, d=0, *, c=2, e=3: 0, True),
        (lambda a=0, b=1, *, c=2: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, b=2, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, *, d=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_the_comparison_of_signatures(function, kept):
    old = record.parameters(lambda a, b=1, *, c=2: 0)
    assert takes_every_call(record.parameters(function), old) == kept


@each_release
def test_names_and_arguments(release):
    today = record.signatures()
    for name, old in promised(release, "signatures").items():
        assert name in today
        assert old is None or takes_every_call(today[name], old), name


@each_release
def test_commands_and_flags(release):
    today, released = record.flags(), promised(release, "flags")
    for name, old in released.items():
        new = today[name]
        became_optional = (old["nargs"], new["nargs"], old["required"]) == (None, "?", True)
        assert new["nargs"] == old["nargs"] or became_optional, name
        assert new["default"] == old["default"], name
        assert new["required"] <= old["required"], name
        assert not new["choices"] or set(new["choices"]) >= set(old["choices"] or [None]), name
    commands = {name.split()[0] for name in released}
    added = [
        new for name, new in today.items() if name not in released and name.split()[0] in commands
    ]
    assert not any(new["required"] for new in added)


@each_release
def test_what_commands_write(release):
    today = json_keys()
    for command, keys in promised(release, "json_keys").items():
        assert set(today[command]) >= set(keys)
    assert rows_written().items() >= promised(release, "rows_written").items()


@each_release
def test_weights_bounds_and_predictions(release):
    with np.load(release / "numbers.npz") as stored:
        for name, array in stored.items():
            # Training is in float32, and another processor adds in another order.
            close = {"abs": 1e-4} if name == "trained anew" else {"rel": 1e-9, "abs": 0}
            assert numbers()[name] == pytest.approx(array, **close), name


@each_release
def test_a_stored_replay_is_the_same_case(release):
    stored = promised(release, "replay")
    assert record.replayed(stored["recipe"]) == stored["q"]


@each_release
def test_checkpoints_open_whole_and_resume(release, file):
    finished = refbn.load_model(release / "finished.npz")
    with np.load(release / "finished.npz") as stored:
        for name, array in nn.named_arrays({"weights": finished.weights}).items():
            assert (array == stored[name]).all()
        assert (finished.losses == stored["losses"]).all()
    refbn.save_model(finished, path := file("", "again.npz"))
    assert members(path) == members(release / "finished.npz")

    path = file((release / "unfinished.npz").read_bytes(), "run.npz")
    with pytest.warns(InputNotice, match="from step 15"):
        resumed = refbn.train(record.GRAPH, checkpoint=path, **record.RUN)
    assert record.answers(resumed) == pytest.approx(record.answers(finished), abs=1e-4)


@pytest.mark.parametrize("release", WITH_EXPORTS, ids=lambda folder: folder.name)
def test_exports_are_written_as_they_were_and_still_start_a_run(release, tmp_path):
    shutil.copy(release / "finished.npz", tmp_path)
    record.write_exports(tmp_path)
    for name in "export_trained.npz", "export_constructed.npz":
        assert members(tmp_path / name) == members(release / name)
    with np.load(release / "export_trained.npz") as stored:
        settings = record.RUN | {"steps": 1, "rate": 1e-10, "hidden": 8}
        started = refbn.train(record.GRAPH, start=dict(stored), **settings)
    finished = refbn.load_model(release / "finished.npz")
    assert record.answers(started) == pytest.approx(record.answers(finished), abs=1e-6)


def test_the_documented_attributes_of_models():
    built, trained = refbn.construct(record.GRAPH), refbn.load_model("chain")
    kinds = [
        [isinstance(m, kind) for m in (built, trained)]
        for kind in (refbn.Construction, refbn.TrainedModel)
    ]
    assert kinds == [[True, False], [False, True]]
    assert (built.kind, built.sharpness, built.prior, built.max_rows) == ("general", 79, 0, 10**9)
    assert [
        built.slices[name] for name in ("values", "target", "flag", "sink", "label", "answer")
    ] == [slice(*ends) for ends in [(0, 9), (9, 12), (12, 13), (13, 14), (14, 17), (17, 20)]]
    assert "sink" in built.slices
    assert built.slices.get("sink") == slice(13, 14)
    assert (trained.settings.width, len(trained.losses), trained.weights.scale) == (
        32,
        14_000,
        None,
    )


def test_models_can_be_taken_apart_and_put_together():
    built = refbn.construct(record.GRAPH)
    first, second = built.weights.blocks
    weights = replace(built.weights, blocks=(first, second))
    settings = built.kind, built.sharpness, built.epsilon, built.prior, built.max_rows
    for again in (
        replace(built, weights=weights),
        refbn.Model(built.graph, weights),
        refbn.Construction(built.graph, weights, *settings, built.slices),
        pickle.loads(pickle.dumps(built)),
    ):
        assert (record.answers(again) == record.answers(built)).all()
