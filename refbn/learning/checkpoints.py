"""A run, finished or not, as an .npz file. docs/formats.md describes it."""

import os
from dataclasses import asdict, dataclass
from importlib import resources
from typing import Any

import numpy as np

from refbn import nn
from refbn.bayes.graph import Graph
from refbn.emulation.transformer import Weights
from refbn.errors import InputError, listing, located, notify
from refbn.formats.arrays import read_archive, require_all_taken, take_like, write_archive
from refbn.formats.documents import require_version
from refbn.formats.network_json import graph_from_json, graph_to_json
from refbn.formats.source import Path, label
from refbn.learning.loop import State
from refbn.learning.model import TrainedModel, initial_weights
from refbn.learning.settings import NAMES, Settings, require_trainable
from refbn.nn.tree import flatten

FORMAT, KIND = 1, "refbn model"
BUILT_IN = ("chain", "tree", "general")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    graph: Graph
    settings: Settings
    state: State[Weights]

    @property
    def finished(self) -> bool:
        """There is nothing to go on with: the last step is done, or Adam's state was not kept."""
        return self.state.step == self.settings.steps or (
            self.state.step > 0 and not self.state.adam
        )

    def model(self) -> TrainedModel:
        return TrainedModel(self.graph, self.state.parameters, self.settings, self.state.losses)


def load_model(source: Path) -> TrainedModel:
    """A built-in model by name, or a checkpoint. A built-in name wins; ./chain is the file."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected the name or the path of a model, not {source!r}")
    if source in BUILT_IN:
        with resources.as_file(resources.files(__package__) / f"models/{source}.npz") as path:
            return read_checkpoint(path).model()
    if source != "-" and not os.path.exists(source):
        raise InputError(f"{source}: no such file, and the built-in models are {listing(BUILT_IN)}")
    run = read_checkpoint(source)
    if run.state.step < run.settings.steps:
        notify(f"{source} is only trained to step {run.state.step:,} of {run.settings.steps:,}")
    return run.model()


def save_model(model: TrainedModel, path: Path) -> None:
    if not isinstance(model, TrainedModel):
        raise InputError("only a trained model can be saved; construct builds the others at once")
    state = State(nn.as_dtype(model.weights, np.float32), len(model.losses), None, model.losses)
    write_checkpoint(path, Checkpoint(model.graph, model.settings, state))


def write_checkpoint(path: Path, run: Checkpoint) -> None:
    state = run.state
    arrays = {**nn.named_arrays({"weights": state.parameters}), "losses": state.losses}
    if state.adam and not run.finished:
        arrays |= {"adam.mean": state.adam.mean, "adam.square": state.adam.square}
    about = {"format": FORMAT, "kind": KIND, **graph_to_json(run.graph)}
    write_archive(path, {**about, "settings": asdict(run.settings)}, arrays)


def read_checkpoint(path: Path) -> Checkpoint:
    with located(label(path)):
        about, arrays = read_archive(path, KIND)
        require_version(about.get("format"), FORMAT)
        require_trainable(graph := graph_from_json(about))
        if not isinstance(given := about.get("settings"), dict) or set(given) != set(NAMES):
            raise InputError(f"its settings must be exactly {listing(NAMES, len(NAMES))}")
        settings = Settings(**given)
        n_steps = min(np.size(arrays.get("losses", ())), settings.steps)
        blank: Any = {"weights": initial_weights(graph, settings), "losses": np.empty(n_steps)}
        if "adam.mean" in arrays:
            blank["adam"] = nn.AdamState(n_steps, *[flatten(blank["weights"])] * 2)
        found = take_like(arrays, blank)
        require_all_taken(arrays)
    state = State(found["weights"], n_steps, found.get("adam"), found["losses"])
    return Checkpoint(graph, settings, state)
