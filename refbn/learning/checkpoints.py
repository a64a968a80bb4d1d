"""A trained model as a checkpoint: its graph and its settings say which arrays it holds."""

from dataclasses import replace
from typing import Any

import numpy as np

from refbn import nn, training
from refbn.bayes.graph import Graph
from refbn.emulation.transformer import Weights
from refbn.errors import InputError, listing, located, require_count
from refbn.formats.archives import read_archive
from refbn.formats.networks.network_json import graph_from_json, graph_to_json
from refbn.formats.source import Path, label
from refbn.learning.model import TrainedModel, initial_weights
from refbn.learning.settings import NAMES, REQUIRED, Settings, require_trainable
from refbn.nn.tree import architecture
from refbn.training.checkpoints import Archive, restore

KIND = "refbn model"


def save(model: TrainedModel, path: Path) -> None:
    if architecture(model.weights) != architecture(initial_weights(model.graph, model.settings)):
        raise InputError(
            "an edit changed the architecture of these weights, so the model's settings do not "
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
    with located(label(path)):
        return _restore(read_archive(path, KIND))


def restored(archive: Archive) -> TrainedModel:
    return _restore(archive)[0]


def _restore(archive: Archive) -> tuple[TrainedModel, training.Checkpoint[Weights]]:
    found = restore(archive, lambda about: initial_weights(*_graph_and_settings(about)), KIND)
    graph, settings = _graph_and_settings(found.about)
    if found.state.step > settings.steps:
        raise InputError(f"it has more losses than its {settings.steps:,} steps")
    start, earlier = found.about.get("start"), found.about.get("earlier_steps", 0)
    require_count("earlier_steps", earlier)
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
