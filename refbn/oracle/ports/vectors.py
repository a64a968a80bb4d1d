"""check_model through files, for a port that Python cannot call. See docs/pretrained.md."""

import json
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from refbn import nn, pretrained
from refbn.errors import InputError, located
from refbn.formats import source
from refbn.formats.archives import read_array
from refbn.formats.output import atomic_folder
from refbn.oracle.engine.outcome import Report
from refbn.oracle.engine.precision import Precision
from refbn.oracle.ports.check import as_run, draw_batches
from refbn.oracle.ports.judging import judge
from refbn.pretrained import LanguageModel

STATES = "hidden_states.npy"


def write_model_vectors(
    folder: source.Path,
    manifest: str,
    head: Mapping[str, Any],
    lm: LanguageModel,
    lengths: Sequence[int] | None,
) -> None:
    batches, cases = draw_batches(lm, lengths, head["seed"]), []
    with atomic_folder(folder) as draft:
        for number, ids in enumerate(batches):
            (case := draft / f"case{number:04}").mkdir()
            np.save(case / "ids.npy", ids)
            np.save(case / STATES, states := np.array(lm.hidden_states(ids)))
            cases.append({"name": case.name, "ids": ids.tolist(), "shape": states.shape})
        name = os.path.abspath(lm.name) if os.path.isdir(lm.name) else lm.name
        about = {**head, "model": name, "checksum": _checksum(lm), "cases": cases}
        (draft / manifest).write_text(json.dumps(about) + "\n")


def judge_model_vectors(
    manifest: Mapping[str, Any], results: Path, precision: Precision, lm: LanguageModel | None
) -> Report:
    try:
        name, checksum = str(manifest["model"]), manifest["checksum"]
        batches = [np.array(case["ids"], np.int64, ndmin=2) for case in manifest["cases"]]
    except (KeyError, TypeError, ValueError, OverflowError):
        batches = []
    if not batches:
        raise InputError("this is not a manifest of a model's vectors")
    lm = pretrained.load(name) if lm is None else lm
    if _checksum(lm) != checksum:
        raise InputError(f"{lm.name} has other weights than those that the vectors were made from")
    runs = []
    for number, ids in enumerate(batches):
        states = read_array(path := results / f"case{number:04}" / STATES)
        with located(path):
            runs.append(as_run(lm, ids, states))
    return judge(lm, runs, precision)


def _checksum(lm: LanguageModel) -> str:
    """Of the weights in float32, whichever dtype they were loaded in."""
    total = 0
    for array in nn.named_arrays(lm.weights).values():
        total = zlib.crc32(np.ascontiguousarray(array, np.float32).data, total)
    return f"{total:08x}"
