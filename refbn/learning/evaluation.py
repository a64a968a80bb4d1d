"""Score a model, counting and the Bayes limit on the same unseen episodes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace

import numpy as np
from scipy.special import rel_entr

from refbn import nn
from refbn.bayes.bdeu import ESS
from refbn.bayes.fast_bdeu import count_sets
from refbn.bayes.graph import Graph
from refbn.bayes.tables import as_distribution, total_variation
from refbn.emulation.counting.fast.merging import MAX_TOKENS, merged_forward
from refbn.emulation.model import Model
from refbn.emulation.structure.closed_form import CHECKED_ROWS, ClosedForm, checked_closed_form
from refbn.errors import InputError, require_count, require_type
from refbn.learning.episodes import Episodes, draw_episodes, episode_prompt, most_tokens
from refbn.learning.model import TrainedModel, notice_sizes, require_row_tokens
from refbn.learning.posterior import matching_counts, posterior, same_real_parents, tally
from refbn.learning.settings import Settings, overridden, require_trainable
from refbn.nn.layer import Array
from refbn.progress import Progress, steps
from refbn.randomness import generator

ROWS = (1, 2, 5, 10, 20, 50, 100, 200, 500)
EPISODES = 10_000
MAX_UNCERTAIN_PARENTS = 8  # the limit sums over every subset
MAX_MIXED_STATES = 30  # and over two components for each state
SCORES_AT_ONCE = 2**20


@dataclass(frozen=True)
class Score:
    """At one context size: each predictor's mean, and the standard error of that mean.

    The predictor "construction" is a closed form. Its weights were run on `checked_rows` rows.
    """

    rows: int
    means: dict[str, float]
    errors: dict[str, float]
    checked_rows: int | None = field(default=None, kw_only=True)


def evaluate(
    model: Model,
    *,
    rows: Sequence[int] = ROWS,
    episodes: int = EPISODES,
    seed: int = 0,
    table_prior: str | None = None,
    dirichlet: float | None = None,
    progress: Progress | None = None,
) -> list[Score]:
    """Total variation from the truth, for the predictors that docs/training.md lists.

    Episodes are shared evenly among the targets. They are like those that the model was trained on,
    unless `table_prior` or `dirichlet` names another prior; the limit is then that prior's.
    """
    prior = {"table_prior": table_prior, "dirichlet": dirichlet}
    given = {name: value for name, value in prior.items() if value is not None}
    settings = Settings(**overridden(asdict(task_of(model)), given))
    scores = []
    require_count("seed", seed)
    require_scorable(model.graph, settings, sizes := context_sizes(rows))
    if isinstance(model, TrainedModel):
        notice_sizes(settings, sizes)
    rival, checked_rows = _closed_form(model, settings, max(sizes, default=0), seed)
    for n_rows in steps(sizes, progress):
        batches = unseen(model, n_rows, episodes, seed, settings)
        parts = [_distances(model, settings, each, rival) for each in batches]
        found = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        score = summarise(n_rows, found)
        # Both saw the same episodes, so their ratio is known far better than either of them.
        ratio = score.means["model"] / (score.means["limit"] or math.inf)
        spread = (found["model"] - ratio * found["limit"]) / (score.means["limit"] or math.inf)
        score.means["ratio"] = ratio
        score.errors["ratio"] = _standard_error(spread)
        scores.append(replace(score, checked_rows=checked_rows))
    return scores


def require_scorable(graph: Graph, settings: Settings, sizes: Sequence[int]) -> None:
    most_parents = max(map(len, graph.parents.values()))
    if settings.edge_probability < 1 and most_parents > MAX_UNCERTAIN_PARENTS:
        raise InputError(f"exact averaging takes at most {MAX_UNCERTAIN_PARENTS} possible parents")
    if settings.prior.is_mixture and max(graph.sizes) > MAX_MIXED_STATES:
        raise InputError(
            f"the mixture's limit takes at most {MAX_MIXED_STATES} states in a variable; give "
            "another prior, such as --dirichlet 0.5"
        )
    _require_few_rows(graph, max(sizes, default=0))


def _require_few_rows(graph: Graph, n_rows: int) -> None:
    if most_tokens(graph, graph.order[-1], n_rows) > MAX_TOKENS or n_rows > 10**9:
        raise InputError(f"{n_rows:,} rows are too many; the limit is {MAX_TOKENS:,} distinct ones")


def task_of(model: Model) -> Settings:
    """A model that was trained on nothing gets the paper's task."""
    require_trainable(require_type(model, Model).graph)
    require_row_tokens(
        model,
        "episodes are for a model whose tokens are its rows, and this one has others too; score it "
        "with held_out, or compare emulate's tables with the truth",
    )
    return model.settings if isinstance(model, TrainedModel) else Settings()


def context_sizes(rows: Sequence[int]) -> list[int]:
    sizes = np.atleast_1d(np.asarray(rows, dtype=object)).tolist()
    for n_rows in sizes:
        require_count("each number of rows", n_rows)
    return [int(n_rows) for n_rows in sizes]


def unseen(
    model: Model, n_rows: int, episodes: int, seed: int, task: Settings | None = None
) -> Iterator[Episodes]:
    """Batches with one query an episode, from random streams that no training step uses."""
    require_count("episodes", episodes, least=2)
    require_count("seed", seed)
    graph = model.graph
    settings = task or task_of(model)
    _require_few_rows(graph, n_rows)
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(1, n_rows)))
    each = math.ceil(episodes / len(graph.names))
    for target in graph.order:
        batch = min(256, math.ceil(SCORES_AT_ONCE / (most_tokens(graph, target, n_rows) + 1) ** 2))
        for start in range(0, each, batch):
            yield draw_episodes(graph, settings, target, n_rows, min(batch, each - start), 1, rng)


def predictions(model: Model, episodes: Episodes, recorder: nn.Recorder | None = None) -> Array:
    """-> (B, Q, R)"""
    weights = model.weights
    prompt = episode_prompt(model.weights, model.graph, episodes)
    answers, _ = merged_forward(
        weights, prompt, episodes.copies, gradients=False, recorder=recorder
    )
    return model.design.answer(answers, episodes.target)


def summarise(n_rows: int, values: dict[str, Array]) -> Score:
    means = {name: float(each.mean()) for name, each in values.items()}
    return Score(n_rows, means, {name: _standard_error(each) for name, each in values.items()})


def _standard_error(values: Array) -> float:
    return float(values.std(ddof=1) / math.sqrt(len(values)))


def _closed_form(
    model: Model, settings: Settings, max_rows: int, seed: int
) -> tuple[ClosedForm, int] | tuple[None, None]:
    """That of the structure construction, if the graph is unknown and its parent sets are few."""
    graph = model.graph
    most_parents = max(map(len, graph.parents.values()))
    is_small = count_sets(len(graph.names) - 1, most_parents) <= 2**MAX_UNCERTAIN_PARENTS
    if settings.edge_probability == 1 or not is_small:
        return None, None
    n_rows, rng = max(CHECKED_ROWS), generator(seed)
    episode = draw_episodes(graph, settings, graph.order[-1], n_rows, 1, 1, rng)
    rows = episode.rows[0].repeat(episode.copies[0].astype(np.int64), axis=0)
    return checked_closed_form(graph, rows, most_parents, ESS, max(max_rows, n_rows))


def _distances(
    model: Model, settings: Settings, episodes: Episodes, construction: ClosedForm | None
) -> dict[str, Array]:
    graph = model.graph
    before = graph.earlier(episodes.target)
    on_parents = tally(graph, episodes, same_real_parents(graph, episodes))
    on_earlier = matching_counts(graph, episodes, before)
    belief = posterior(graph, settings, episodes)
    answers = {
        "model": predictions(model, episodes),
        "limit": belief.median(),
        "mle": as_distribution(on_parents),
        "naive": as_distribution(on_earlier),
        "posterior_mean": belief.mean(),
        "naive_posterior_mean": posterior(graph, settings, episodes, given=before).mean(),
    }
    if construction is not None:
        prompts = episodes.rows, episodes.copies, episodes.queries, episodes.target
        answers["construction"] = construction.choices(*prompts).weights.sum(axis=-2)
    found = {name: total_variation(p, episodes.truth)[:, 0] for name, p in answers.items()}
    for name, of in {"kl": "model", "kl_limit": "posterior_mean"}.items():
        found[name] = rel_entr(episodes.truth, answers[of].clip(1e-30)).sum(axis=-1)[:, 0]
    # The paper's two baselines are the same counts, scored 1 where no row matches.
    found["paper_mle"] = np.where(on_parents[:, 0].any(axis=-1), found["mle"], 1)
    found["paper_naive"] = np.where(on_earlier[:, 0].any(axis=-1), found["naive"], 1)
    return found
