"""Gradient descent writes a hidden tree into attention (Nichani et al., arXiv 2402.14735).

Places form a fixed tree. Each sequence has a transition matrix of its own, and each token is drawn
given its parent's. The task is the matrix's row for a last, random token. In their reduced model,

    answer = X' softmax(S X A2' x_last),   S = causal_softmax(A1)

layer 1 brings each place a token, and layer 2 averages the places that were brought the last one.
That estimates the row only if S brings the parent's token.
"""

from typing import TypeAlias

import numpy as np

from refbn import nn
from refbn.bayes.sampling import draw
from refbn.nn.layer import Array
from refbn.progress import Progress, steps
from refbn.studies.finding import Check, Finding, Panel
from refbn.studies.markov import stationary_of
from refbn.training import Recipe, minimise

CLAIM = (
    "Gradient descent turns the first attention layer into the adjacency matrix of a hidden tree."
)
BATCH, FLOOR = 256, 0.01

Parameters: TypeAlias = tuple[Array, Array]  # A1 (T, T), A2 (states, states)


def draw_task(
    parents: Array, n_states: int, linked: bool, rng: np.random.Generator
) -> tuple[Array, Array]:
    """One-hot sequences (B, T, states), and the row to predict (B, states).

    Place t + 1 has the parent parents[t]. Unless linked, a token ignores its parent.
    """
    moves = rng.dirichlet(np.full(n_states, 0.1), (BATCH, n_states)) + 1e-9  # so none is absorbing
    moves /= moves.sum(axis=-1, keepdims=True)
    each, usual = np.arange(BATCH), stationary_of(moves)
    tokens = [draw(usual, each, rng.random(BATCH))]
    for parent in parents:
        tokens.append(
            draw(moves[each, tokens[parent]] if linked else usual, each, rng.random(BATCH))
        )
    last = rng.integers(n_states, size=BATCH)
    return np.eye(n_states)[np.column_stack([*tokens, last])], moves[each, last]


def loss(p: Parameters, x: Array, wanted: Array) -> tuple[float, Parameters]:
    """-sum(wanted ln(answer + FLOOR)) and its gradient. Layer 1's only score is the bias A1."""
    blank = np.zeros((*x.shape[:-1], 1))
    brought, back_first = nn.attention(blank, blank, x, bias=p[0], causal=True)
    q, back_query = nn.linear(nn.Linear(p[1]), x[:, -1:])
    answer, back_second = nn.attention(q, brought, x, scale=1)
    dq, d_brought, _ = back_second(-wanted[:, None] / (answer + FLOOR) / len(x))
    value = -(wanted * np.log(answer[:, 0] + FLOOR)).sum() / len(x)
    return value, (back_first(d_brought)[3], back_query(dq)[0].weight)


def learn(parents: Array, n_states: int, recipe: Recipe, *, linked: bool, frozen: bool) -> Array:
    """S after training, for the places that have a parent.  -> (T - 2, T - 1)"""

    def objective(p: Parameters, rng: np.random.Generator) -> tuple[float, Parameters]:
        value, (d_first, d_second) = loss(p, *draw_task(parents, n_states, linked, rng))
        return value, (d_first, 0 * d_second if frozen else d_second / recipe.rate)

    length = len(parents) + 2
    start = np.zeros((length, length)), np.eye(n_states) * (0.5 if frozen else 0.1)
    scores = minimise(start, objective, recipe).parameters[0]
    return nn.softmax(np.where(nn.causal_mask(length, length), scores, -np.inf))[0][1:-1, :-1]


def run(
    seed: int, progress: Progress | None, *, n_steps: int = 200, trees: int = 8, length: int = 20
) -> Finding:
    rng = np.random.default_rng(seed)
    settings = {"tree": (True, True), "no tree": (False, True), "both layers": (True, False)}
    found: dict[str, list[Array]] = {name: [] for name in settings}
    weight: dict[str, list[Array]] = {name: [] for name in settings}
    for tree in steps(range(trees), progress):
        parents = rng.integers(np.arange(1, length - 1))
        recipe = Recipe(
            n_steps, 100, seed=seed * trees + tree, optimiser="sgd", cosine=False, clip=None
        )
        learned = {
            name: learn(parents, 3 + tree % 8, recipe, linked=linked, frozen=frozen)
            for name, (linked, frozen) in settings.items()
        }
        for name, attention in learned.items():
            found[name].append(attention.argmax(axis=1) == parents)
            weight[name].append(attention[np.arange(len(parents)), parents])
    edges, weights = ({name: float(np.mean(d[name])) for name in settings} for d in (found, weight))
    control = "tokens that ignore their parents"
    checks = [
        Check("share of edges recovered", edges["tree"], control, edges["no tree"], least=0.99),
        Check(
            "mean attention on the parent", weights["tree"], control, weights["no tree"], least=0.9
        ),
    ]
    matrices = {
        "the tree": np.eye(length - 1)[parents],
        "layer 1": learned["tree"],
        "the control": learned["no tree"],
    }
    panels = [
        Panel(
            f"{name}: place looked at",
            "place",
            range(length - 1),
            {str(t): row for t, row in enumerate(matrix, 1)},
            image=True,
        )
        for name, matrix in matrices.items()
    ]
    remark = (
        f"This is the reduced model, with layer 2 frozen. Training it too, at rate 1, recovers "
        f"{edges['both layers']:.0%} of the edges, with attention {weights['both layers']:.2f}."
    )
    return Finding(CLAIM, checks, panels, [remark])
