"""From a Bayesian network to a transformer that computes its MLE, and to one that learns to.

This file holds the whole path and needs only NumPy. Run it to see three estimators side by side.

Variables are numbered from 0, with parents first, and so are their states. In the shapes, there are
N rows, M variables, T tokens, D numbers in a token's stream, and H heads.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

Array = np.ndarray[Any, Any]
Weights = dict[str, Array]
Layer = tuple[Array, Callable[[Array], tuple[Array, Weights]]]  # y, and dy -> (dx, d_weights)


class Graph(NamedTuple):
    sizes: list[int]  # how many states each variable has
    parents: list[list[int]]  # the parents of each variable


# 1. A network gives rows, and counting the rows gives back its tables.
def draw(probabilities: Array, uniform: Array) -> Array:
    """The state in whose stretch of the cumulative distribution each uniform number falls."""
    cumulative = probabilities.cumsum(axis=-1)
    return np.asarray((cumulative / cumulative[..., -1:] <= uniform[..., None]).sum(axis=-1))


def sample(graph: Graph, tables: list[Array], n: int, rng: Generator) -> Array:
    """Draw each variable from the line of its table that its parents select.  -> (N, M)"""
    rows = np.zeros((n, len(tables)), int)
    for m, table in enumerate(tables):
        rows[:, m] = draw(table[tuple(rows[:, graph.parents[m]].T)], rng.random(n))
    return rows


def mle(graph: Graph, rows: Array, query: Array, target: int) -> Array:
    """The frequency of each state of the target, among the rows that have the query's parents."""
    parents, n_states = graph.parents[target], graph.sizes[target]
    matching = (rows[:, parents] == query[parents]).all(axis=1)
    counts = np.bincount(rows[matching, target], minlength=n_states)
    return counts / counts.sum() if counts.any() else np.full(n_states, 1 / n_states)


# 2. The rows and the query become the tokens of a prompt.
def sinusoid(position: int, width: int = 8) -> Array:
    """A position as the hands of some clocks, each slower than the last: sin, cos, sin, cos ..."""
    angles = position / 10_000 ** (np.arange(0, width, 2) / width)
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).ravel()


def encode(graph: Graph, rows: Array, query: Array, target: int) -> Array:
    """A token is: each variable one-hot | the target's position | 1 in the query.  -> (T, width)"""
    known = np.where(np.arange(len(query)) < target, query, -1)  # the rest is not yet generated
    cells = np.vstack([rows, known])
    values = [cells[:, [m]] == np.arange(n_states) for m, n_states in enumerate(graph.sizes)]
    position = np.tile(sinusoid(target), (len(cells), 1))
    is_query = np.arange(len(cells)) == len(rows)
    return np.column_stack([*values, position, is_query])


# 3. The transformer. A layer returns its output y and its backward pass, which is given dy, the
# gradient of the loss for y, and returns the gradients for the layer's input and weights.
def feed_forward(w: Weights, x: Array) -> Layer:
    """y = relu(x W_up + bias) W_down, for each token alone.  (T, D) -> (T, D)"""
    hidden = np.maximum(x @ w["up"] + w["bias"], 0)

    def backward(dy: Array) -> tuple[Array, Weights]:
        d_hidden = (dy @ w["down"].T) * (hidden > 0)
        dw = {"up": x.T @ d_hidden, "bias": d_hidden.sum(axis=0), "down": hidden.T @ dy}
        return d_hidden @ w["up"].T, dw

    return hidden @ w["down"], backward


def softmax(scores: Array) -> Array:
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))  # the shift prevents overflow
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def attention(w: Weights, x: Array) -> Layer:
    """y = concatenate(softmax(q k') v, for each head) W_out.  (T, D) -> (1, D)

    Only the last token asks, since only it is read out. The usual scale is a part of W_query.
    """
    q, k, v = x[-1:] @ w["query"], x @ w["key"], x @ w["value"]  # each (H, 1 or T, its width)
    p = softmax(q @ k.mT)  # (H, 1, T): the share of each token in a head's average
    heads = np.hstack(list(p @ v))

    def backward(dy: Array) -> tuple[Array, Weights]:
        d_heads = np.stack(np.hsplit(dy @ w["out"].T, len(p)))
        dp, dv = d_heads @ v.mT, p.mT @ d_heads
        d_scores = p * (dp - (p * dp).sum(axis=-1, keepdims=True))
        dq, dk = d_scores @ k, d_scores.mT @ q
        dx = (dk @ w["key"].mT + dv @ w["value"].mT).sum(axis=0)  # what is used twice gets the sum
        dx[-1:] += (dq @ w["query"].mT).sum(axis=0)
        return dx, {"query": x[-1:].T @ dq, "key": x.T @ dk, "value": x.T @ dv, "out": heads.T @ dy}

    return heads @ w["out"], backward


def transformer(w: Weights, tokens: Array) -> Layer:
    """Read the tokens into a stream, let each layer add to it, and read out the query's answer."""
    x = tokens @ w["read_in"]
    update, back_feed_forward = feed_forward(w, x)
    x = x + update
    update, back_attention = attention(w, x)
    last = (x[-1:] + update)[0]

    def backward(d_answer: Array) -> tuple[Array, Weights]:
        d_last = d_answer[None] @ w["read_out"].T
        dx, dw_attention = back_attention(d_last)
        dx[-1:] += d_last  # the stream also goes past each layer
        through_layer, dw_feed_forward = back_feed_forward(dx)
        dx = dx + through_layer
        dw_ends = {"read_in": tokens.T @ dx, "read_out": np.outer(last, d_answer)}
        return dx @ w["read_in"].T, dw_ends | dw_attention | dw_feed_forward

    return last @ w["read_out"], backward


def predict(w: Weights, graph: Graph, rows: Array, query: Array, target: int) -> Array:
    """The transformer's answer to the question that `mle` answers."""
    answer, _ = transformer(w, encode(graph, rows, query, target))
    return answer[: graph.sizes[target]]


def generate(w: Weights, graph: Graph, rows: Array, rng: Generator) -> Array:
    """One new row. This is `sample`, with the transformer in the place of the tables."""
    new = np.full(len(graph.sizes), -1)
    for m in range(len(new)):
        answer = predict(w, graph, rows, new, m)
        new[m] = draw(answer.clip(1e-300), rng.random(()))  # a trained answer can dip below 0
    return new


# 4. Weights that count, written from the graph alone.
def construct(graph: Graph, sharpness: float = 79.0, query_weight: float = 1e-13) -> Weights:
    """The feed-forward gives each token a key, which holds the target's parents, and a vote, which
    holds the target. Attention then averages the votes of the rows whose key is the query's."""
    n_values, n_states = sum(graph.sizes), max(graph.sizes)
    widths = [n_values, len(sinusoid(0)), 1, n_values, 1, n_states, n_states]
    # The parts of the stream. Each is a stack of unit vectors, one for each of its entries.
    parts = np.split(np.eye(sum(widths)), np.cumsum(widths[:-1]))
    values, position, is_query, key, log_weight, vote, answer = parts
    entries_of = np.split(np.arange(n_values), np.cumsum(graph.sizes[:-1], dtype=int))

    # A rule is: if the target is m, and this entry of the stream is 1, then add this to the stream.
    rules = []
    for m, own in enumerate(entries_of):
        rules += [(m, values[i], key[i]) for parent in graph.parents[m] for i in entries_of[parent]]
        rules += [(m, values[i], vote[state]) for state, i in enumerate(own)]
        # The query votes for all states alike, so faintly that it matters only if no row matches.
        uniform = vote[: len(own)].mean(axis=0)
        rules.append((m, is_query[0], uniform + np.log(query_weight) * log_weight[0]))

    # One ReLU unit carries out each rule. A sinusoid's dot product with itself is 4, and with any
    # other below 3.85, so the unit gets entry + 8 (4 - 4) for the target m, and else less than 0.
    return {
        "read_in": np.vstack([values, position, is_query]),
        "up": np.column_stack([entry + 8 * sinusoid(m) @ position for m, entry, _ in rules]),
        "bias": np.full(len(rules), -8 * 4.0),
        "down": np.vstack([added for _, _, added in rules]),
        # One head, whose score is sharpness * (the parents that agree) + log_weight.
        "query": np.vstack([sharpness * key, is_query]).T[None],
        "key": np.vstack([key, log_weight]).T[None],
        "value": vote.T[None],
        "out": answer,
        "read_out": answer.T,
    }


# 5. Or learn the weights. Each prompt comes from new tables, so the model cannot memorise them,
# and must learn to read the rows.
def episode(graph: Graph, n: int, rng: Generator) -> tuple[Array, Array, int, Array]:
    """n rows from random tables, a query, its target, and the true answer."""
    tables = [
        rng.dirichlet(np.ones(n_states), [graph.sizes[parent] for parent in parents])
        for n_states, parents in zip(graph.sizes, graph.parents, strict=True)
    ]
    rows, target = sample(graph, tables, n + 1, rng), int(rng.integers(len(tables)))
    return rows[:-1], rows[-1], target, tables[target][tuple(rows[-1, graph.parents[target]])]


def random_weights(graph: Graph, rng: Generator, width: int = 32, heads: int = 2) -> Weights:
    shapes = {
        "read_in": (sum(graph.sizes) + len(sinusoid(0)) + 1, width),
        **dict.fromkeys(["up", "down", "out"], (width, width)),
        **dict.fromkeys(["query", "key", "value"], (heads, width, width // heads)),
        "read_out": (width, max(graph.sizes)),
    }
    w = {name: rng.normal(0, 0.5 / np.sqrt(shape[-2]), shape) for name, shape in shapes.items()}
    return w | {"bias": np.zeros(width)}


def train(graph: Graph, rng: Generator, steps: int = 1500, batch: int = 16) -> Weights:
    """Adam: each weight moves by the running mean of its gradient, over its root mean square."""
    w = random_weights(graph, rng)
    mean, square = ({name: np.zeros_like(w[name]) for name in w} for _ in range(2))
    for step in range(1, steps + 1):
        gradients = []
        for _ in range(batch):
            rows, query, target, truth = episode(graph, int(rng.integers(1, 60)), rng)
            answer, backward = transformer(w, encode(graph, rows, query, target))
            wanted = np.append(truth, np.zeros(len(answer) - len(truth)))
            gradients.append(backward(2 * (answer - wanted))[1])  # the loss is the squared error
        rate = 0.01 * (1 - (step - 1) / steps)
        for name in w:
            g = np.mean([each[name] for each in gradients], axis=0)
            mean[name] = 0.9 * mean[name] + 0.1 * g
            square[name] = 0.99 * square[name] + 0.01 * g**2
            # Both began at zero, and these divisors make up for it.
            root_mean_square = np.sqrt(square[name] / (1 - 0.99**step))
            w[name] -= rate * mean[name] / (1 - 0.9**step) / (root_mean_square + 1e-8)
    return w


def main() -> None:
    rng = np.random.default_rng(0)
    graph = Graph(sizes=[2, 2, 2], parents=[[], [0], [1]])  # a chain, such as cloudy -> rain -> wet
    constructed, trained = construct(graph), train(graph, rng)

    print("Mean distance from the true probabilities, over 1,000 random networks:\n")
    print("  rows  counting  constructed  trained")
    for n in 2, 10, 50:
        distances = []
        for _ in range(1000):
            rows, query, target, truth = episode(graph, n, rng)
            answers = [mle(graph, rows, query, target)]
            answers += [predict(w, graph, rows, query, target) for w in (constructed, trained)]
            distances.append([abs(answer - truth).sum() / 2 for answer in answers])
        print("{:6} {:9.4f} {:12.4f} {:8.4f}".format(n, *np.mean(distances, axis=0)))

    rows = np.array([[0, 0, 0], [0, 0, 1], [1, 1, 1], [1, 0, 0]])
    new = [generate(constructed, graph, rows, rng) for _ in range(6)]
    print("\nFrom the rows", *rows, "the construction generates\n\n ", *new)


if __name__ == "__main__":
    main()
