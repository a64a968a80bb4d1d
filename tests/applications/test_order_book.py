import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refbn import nn
from refbn.applications import order_book
from refbn.applications.order_book import Books, planted_books


def books_at(mids):
    prices = np.add.outer(mids, [[0.5, -0.5]])
    return Books(prices, np.ones_like(prices))


@given(st.lists(st.integers(-2, 2), max_size=30))
def test_the_label_is_the_next_move(moves):
    mids = (1000 + np.cumsum([*moves, *[1, 0, -1] * 30, 0])).tolist()
    waits = [
        next((later for later in mids[t:] if later != mid), None) for t, mid in enumerate(mids)
    ]
    expected = [wait > mid for wait, mid in zip(waits, mids, strict=True) if wait]
    assert order_book.next_moves(books_at(mids))[0].tolist() == expected


def test_no_move_is_shared_between_training_and_test():
    found = order_book.compare(books_at(np.repeat(100 + np.arange(101) % 2, 7)), n_steps=1)
    assert (found.n_moves, len(found.up)) == (20, 140)


def test_the_gradient():
    rng = np.random.default_rng(0)
    p = nn.map_arrays(lambda a: rng.normal(0, 0.3, a.shape), order_book.initial(10, rng))
    tokens = order_book.tokens_of(planted_books(3, rng), 3)
    nn.check_gradients(lambda p: order_book.forward(p, tokens), p, entries=1)


def test_queue_imbalance_recovers_a_logistic_law():
    rng = np.random.default_rng(0)
    books = planted_books(50_000, rng)
    ask, bid = books.sizes[:, 0].T
    chance = 1 / (1 + np.exp(0.3 - 2 * (bid - ask) / (bid + ask)))
    fitted = order_book.queue_imbalance(books, np.arange(50_000), rng.random(50_000) < chance)
    assert fitted == pytest.approx(chance, abs=0.02)


@pytest.mark.slow
def test_the_planted_pattern_is_beyond_queue_imbalance(run):
    found = json.loads(run("order-book", "--steps", 120, "--json")[1])
    assert found["beats"] == {"imbalance": True, "majority": True}
    assert found["accuracy"]["transformer"] > found["accuracy"]["imbalance"] + 0.1 > 0.7


def test_files(run, file):
    rows = [f"{101 + t % 2},5,{99 + t % 2},7\n" for t in range(100)]
    assert "beats neither baseline" in run("order-book", file("".join(rows)), "--steps", 1)[1]
    status, _, err = run("order-book", file("".join(rows[:10])))
    assert (status, "too few rows: the mid-price moves 9 times" in err) == (2, True)
