"""Train a model on episodes, with a checkpoint that makes the run safe to stop."""

import math
import os
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from refbn.bayes.graph import Graph
from refbn.emulation.transformer import Weights
from refbn.errors import InputError, notify, require_type
from refbn.formats.source import Path
from refbn.learning.checkpoints import KIND, about_model, read_model
from refbn.learning.episodes import draw_episodes, most_tokens
from refbn.learning.model import TrainedModel, initial_weights
from refbn.learning.objective import episode_loss
from refbn.learning.settings import Settings, choose_settings
from refbn.nn.layer import Array, Output
from refbn.progress import Progress
from refbn.training import Recipe, keep_freed_memory, minimise
from refbn.training.runs import working_file

REPLAYED = 20
FULL_BATCH_TOKENS = 32  # above this many in a context, a batch has fewer episodes
MAX_WEIGHT = 1e3  # with norms and a bounded loss, nothing else shows that the weights have run away


def train(
    graph: Graph,
    *,
    checkpoint: Path | None = None,
    resume: bool = False,
    progress: Progress | None = None,
    **given: Any,
) -> TrainedModel:
    """Learn to predict each variable of any network on this graph from the rows in the prompt.

    The other keywords are the settings in docs/training.md. With a checkpoint, the run is saved as
    it goes, and the same call picks it up again after a stop. With `resume`, the checkpoint must
    exist and supplies the settings, and a finished one is returned as it is.
    """
    require_type(graph, Graph)
    if resume:
        if checkpoint is None:
            raise InputError("resume needs the checkpoint to go on from")
        working = working_file(checkpoint, KIND)
        model, resumable = read_model(working if os.path.exists(working) else checkpoint)
        given = asdict(model.settings) | given
        if not resumable:
            if (model.graph, model.settings) != (graph, choose_settings(graph, **given)):
                raise InputError(
                    f"{checkpoint} is finished, and has another graph or other settings"
                )
            if (done := len(model.losses)) < model.settings.steps:
                notify(f"{checkpoint} is only trained to step {done:,}, and cannot go on")
            return model
    settings = choose_settings(graph, **given)
    recipe = Recipe(
        settings.steps,
        settings.rate,
        seed=settings.seed,
        optimiser="muon",
        muon_except=("read_in", "read_out"),
        warmup=settings.steps // 50,
        max_weight=MAX_WEIGHT,
    )

    def objective(weights: Weights, rng: np.random.Generator) -> tuple[Array, Weights]:
        loss, backward = batch_loss(graph, settings, weights, rng)
        return loss, backward(1.0)

    keep_freed_memory()
    state = minimise(
        initial_weights(graph, settings),
        objective,
        recipe,
        checkpoint=checkpoint,
        about=about_model(graph, settings),
        kind=KIND,
        progress=progress,
    )
    model = TrainedModel(graph, state.parameters, settings, state.losses)
    _notify_unless_learned(model, recipe)
    return model


def batch_loss(
    graph: Graph, settings: Settings, weights: Weights, rng: np.random.Generator
) -> Output[Weights]:
    """One target and one context size for the batch. Mixed sizes teach the model how far to trust
    its counts, which a model trained at one size never learns."""
    target = graph.order[rng.integers(len(graph.order))]
    most = settings.max_rows
    n_rows = int(math.exp(rng.uniform(math.log(0.8), math.log(most + 1))))  # now and then, none
    long = int(rng.uniform(0.05, 0.8) * most)
    if rng.random() < 0.5 and most_tokens(graph, target, long) < long:  # merged, these are cheap
        n_rows = long
    crowding = max(1, most_tokens(graph, target, n_rows) / FULL_BATCH_TOKENS)
    batch = math.ceil(settings.batch / crowding)
    episodes = draw_episodes(graph, settings, target, n_rows, batch, settings.queries, rng)
    return episode_loss(weights, graph, episodes, settings.loss)


def _notify_unless_learned(model: TrainedModel, recipe: Recipe) -> None:
    """A rate can be far too high without diverging. Replay the last batches on a blank model."""
    if recipe.steps >= 10 * REPLAYED:
        graph, settings = model.graph, model.settings
        blank = partial(batch_loss, graph, settings, initial_weights(graph, settings))
        guessing = np.mean([blank(recipe.rng_at(recipe.steps - i))[0] for i in range(REPLAYED)])
        if model.losses[-REPLAYED:].mean() > 0.99 * guessing:
            notify("the model is no better than a uniform guess; try another rate, or more steps")
