"""A trained model as a checkpoint: its graph and its settings say which arrays it holds."""

import os
from dataclasses import replace
from importlib import resources
from typing import Any

import numpy as np

from refbn import nn, training
from refbn.bayes.graph import Graph
from refbn.emulation.transformer import Weights
from refbn.errors import InputError, listing, notify, require_count
from refbn.formats.networks.network_json import graph_from_json, graph_to_json
from refbn.formats.source import Path, label
from refbn.learning.model import TrainedModel, initial_weights
from refbn.learning.settings import NAMES, REQUIRED, Settings, require_trainable
from refbn.nn.tree import outline

KIND = "refbn model"
BUILT_IN = ("chain", "tree", "general")


def load_model(source: Path) -> TrainedModel:
    """A built-in model by name, or a checkpoint. A built-in name wins; ./chain is the file."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected the name or the path of a model, not {source!r}")
    if source in BUILT_IN:
        with resources.as_file(resources.files(__package__) / f"models/{source}.npz") as path:
            return read_model(path)[0]
    if source != "-" and not os.path.exists(source):
        raise InputError(f"{source}: no such file, and the built-in models are {listing(BUILT_IN)}")
    model, _ = read_model(source)
    if (done := len(model.losses)) < model.settings.steps:
        notify(f"{source} is only trained to step {done:,} of {model.settings.steps:,}")
    return model


def save_model(model: TrainedModel, path: Path) -> None:
    if not isinstance(model, TrainedModel):
        raise InputError("only a trained model can be saved; construct builds the others at once")
    if _architecture(model.weights) != _architecture(initial_weights(model.graph, model.settings)):
        raise InputError(
            "these weights were edited beyond their numbers, so the model's settings do not "
            "describe them; save them with refbn.training.save"
        )
    with np.errstate(over="ignore"):  # save refuses what is too large for float32
        weights = nn.as_dtype(model.weights, np.float32)
    state = training.State(weights, losses=np.asarray(model.losses, np.float32))
    training.save(path, state, about=about_model(model), kind=KIND)


def about_model(model: TrainedModel) -> dict[str, Any]:
    about = {**graph_to_json(model.graph), "settings": model.settings.stored()}
    start = {"start": model.start, "earlier_steps": model.earlier_steps}
    return about if model.start is None else about | start


def read_model(path: Path) -> tuple[TrainedModel, training.Checkpoint[Weights]]:
    """(the model as far as it is trained, the checkpoint that holds it)"""
    found = training.load(
        path, lambda about: initial_weights(*_graph_and_settings(about)), kind=KIND
    )
    graph, settings = _graph_and_settings(found.about)
    if found.state.step > settings.steps:
        raise InputError(f"{label(path)}: it has more losses than its {settings.steps:,} steps")
    start, earlier = found.about.get("start"), found.about.get("earlier_steps", 0)
    require_count(f"{label(path)}: earlier_steps", earlier)
    model = TrainedModel(graph, found.parameters, settings, found.state.losses)
    return replace(model, start=start and str(start), earlier_steps=earlier), found


def _graph_and_settings(about: dict[str, Any]) -> tuple[Graph, Settings]:
    require_trainable(graph := graph_from_json(about))
    given = about.get("settings")
    if not isinstance(given, dict) or not set(REQUIRED) <= set(given) <= set(NAMES):
        raise InputError(
            f"its settings must be exactly {listing(REQUIRED, len(NAMES))}, and any of "
            f"{listing(NAMES[len(REQUIRED) :])}"
        )
    return graph, Settings(**given)


def _architecture(weights: Weights) -> str:
    """Every shape and setting, and no number."""
    return outline(nn.map_arrays(lambda array: np.array(array.shape), weights))
