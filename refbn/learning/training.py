"""Train a model on episodes, with a checkpoint that makes the run safe to stop."""

import math
import os
import time
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from refbn.bayes.graph import Graph
from refbn.emulation.transformer import Weights
from refbn.errors import InputError, notify, require_type
from refbn.formats.output import require_writable
from refbn.formats.source import Path
from refbn.learning.checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from refbn.learning.episodes import draw_episodes, most_tokens
from refbn.learning.loop import Recipe, State, descend
from refbn.learning.model import TrainedModel, initial_weights
from refbn.learning.objective import episode_loss
from refbn.learning.settings import NAMES, Settings, choose_settings
from refbn.progress import Progress

SAVE_EVERY = 5.0  # seconds: the most work that a kill can lose
REPLAYED = 20
FULL_BATCH_TOKENS = 32  # above this many in a context, a batch has fewer episodes


def train(
    graph: Graph, *, checkpoint: Path | None = None, progress: Progress | None = None, **given: Any
) -> TrainedModel:
    """Learn to predict each variable of any network on this graph from the rows in the prompt.

    The other keywords are the settings in docs/training.md. With a checkpoint, the run is saved as
    it goes, and the same call picks it up again after a stop.
    """
    settings = choose_settings(require_type(graph, Graph), **given)
    run = Checkpoint(graph, settings, State(initial_weights(graph, settings)))
    if checkpoint is not None:
        require_writable(checkpoint)
        working = working_file(checkpoint)
        run = _resumed(run, working) if os.path.isfile(working) else run
    recipe = Recipe(
        settings.steps, settings.rate, settings.seed, "muon", warmup=settings.steps // 50
    )
    states = descend(run.state, partial(batch_loss, graph, settings), recipe, progress)
    saved = time.monotonic()
    try:
        for state in states:
            run = Checkpoint(graph, settings, state)
            if checkpoint is not None and time.monotonic() > saved + SAVE_EVERY:
                write_checkpoint(working, run)
                saved = time.monotonic()
    except KeyboardInterrupt:
        if checkpoint is not None:
            write_checkpoint(working, run)
            notify(f"stopped after step {run.state.step:,}; run it again to go on from {working}")
        raise
    if checkpoint is not None:
        write_checkpoint(checkpoint, run)
        if working != os.fspath(checkpoint):
            with suppress(FileNotFoundError):
                os.remove(working)
    _notify_unless_learned(run, recipe)
    return run.model()


def batch_loss(
    graph: Graph, settings: Settings, weights: Weights, rng: np.random.Generator
) -> tuple[float, Weights]:
    """One target and one context size for the batch. Mixed sizes teach the model how far to trust
    its counts, which a model trained at one size never learns."""
    target, most = graph.order[rng.integers(len(graph.order))], settings.max_rows
    n_rows = int(math.exp(rng.uniform(math.log(0.8), math.log(most + 1))))  # now and then, none
    long = int(rng.uniform(0.05, 0.8) * most)
    if rng.random() < 0.5 and most_tokens(graph, target, long) < long:  # merged, these are cheap
        n_rows = long
    crowding = max(1, most_tokens(graph, target, n_rows) / FULL_BATCH_TOKENS)
    batch = math.ceil(settings.batch / crowding)
    episodes = draw_episodes(graph, settings, target, n_rows, batch, settings.queries, rng)
    return episode_loss(weights, graph, episodes, settings.loss)


def working_file(path: Path) -> str:
    """Where an unfinished run goes: the path itself, unless that holds something else."""
    path = os.fspath(path)
    with suppress(InputError):
        if not os.path.exists(path) or (
            os.path.isfile(path) and not read_checkpoint(path).finished
        ):
            return path
    return f"{path}.part"


def _notify_unless_learned(run: Checkpoint, recipe: Recipe) -> None:
    """A rate can be far too high without diverging. Replay the last batches on a blank model."""
    if recipe.steps >= 10 * REPLAYED:
        blank = partial(
            batch_loss, run.graph, run.settings, initial_weights(run.graph, run.settings)
        )
        guessing = np.mean([blank(recipe.rng_at(recipe.steps - i))[0] for i in range(REPLAYED)])
        if run.state.losses[-REPLAYED:].mean() > 0.99 * guessing:
            notify("the model is no better than a uniform guess; try another rate, or more steps")


def _resumed(wanted: Checkpoint, path: str) -> Checkpoint:
    found = read_checkpoint(path)
    pairs = {
        name: (getattr(found.settings, name), getattr(wanted.settings, name)) for name in NAMES
    }
    differences = [
        f"{name}={old!r}, not {new!r}" for name, (old, new) in pairs.items() if old != new
    ]
    if found.graph != wanted.graph or differences:
        what = "another graph" if found.graph != wanted.graph else "; ".join(differences)
        raise InputError(f"{path} holds an unfinished run with {what}: resume it, or delete it")
    notify(f"going on from step {found.state.step:,} of {path}")
    return found
