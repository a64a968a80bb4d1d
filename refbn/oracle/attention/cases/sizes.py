"""The sizes of a case: small ones, which show most faults at once, and those of real models."""

from typing import NamedTuple

import numpy as np

from refbn.oracle.attention.conventions import WIDTHS, Settings
from refbn.oracle.engine.arrays import LENGTHS
from refbn.oracle.engine.choices import Picker

# Forms that are cheap, because they are short or are long in one direction only.
SMALL_FORMS = ("any",) * 12 + ("decoding", "decoding", "few keys", "many heads")
LARGE_FORMS = ("tiles", "long cache")
# These keep a default check to some seconds. They give way to the lengths and widths that are set.
MOST_SCORES = (70_000, 160_000)  # in a small case, and in a large one
MOST_PRODUCTS = 30_000_000  # in q k'
MOST_KEYS = 700_000  # elements of k, with a copy for each query head

LONG = (129, 257, 259, 513, 770, 1025, 2049, 4099)
TILED = (129, 129, 130, 160, 191, 192, 193, 255, 256, 257, 258, 320, 384, 385, 512, 513, 640, 1025)
# float16 can count to each of these, so a softmax whose sum is stored in it is still right.
CACHES = (8193, 16_385, 32_768, 32_769, 32_769, 33_000, 40_001, 49_153)
WIDE = (16, 32, 64, 64, 64, 72, 80, 96, 128, 128, 160, 192, 256, 256)
# Every size in order, for a large failure to shrink along.
ALL_LENGTHS = sorted({*LENGTHS, *LONG, *TILED, *CACHES, 1024, 2048, 4096, 8192, 16_384})
ALL_WIDTHS = sorted({*WIDTHS, *WIDE})

SEQUENCES = ("equal", "any", "any", "one short", "tile edges", "no queries", "no keys")


class Sizes(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    width: int
    value_width: int


def forms(settings: Settings, n_options: int) -> tuple[str, ...]:
    """The large forms need lengths that the settings allow. More options need more tiled cases."""
    tiles = ("tiles",) * (3 if n_options > 4 else 2) if _tiled(settings) else ()
    cache = ("long cache",) if _caches(settings) and not settings.same_lengths else ()
    return SMALL_FORMS + (tiles + cache if settings.large else ())


def pick_sizes(pick: Picker, form: str, settings: Settings, ragged: str | None) -> Sizes:
    large = form in LARGE_FORMS
    n_queries, n_keys = (_large_lengths if large else _small_lengths)(pick, form, settings)
    if settings.query_lengths is not None:
        n_queries = pick("query length", sorted(settings.query_lengths))
    elif ragged == "keys":  # the queries are the last of a sequence's tokens
        n_queries = min(n_queries, n_keys)
    room = max(2, MOST_SCORES[large] // (max(n_queries, 32) * max(n_keys, 32)))
    if large and (form == "long cache" or settings.lengths is not LENGTHS or room == 3):
        room = max(room, 4)  # or heads could seldom be grouped
    counts = _head_counts(form, settings)
    heads, key_heads = pick("heads", counts, [pair for pair in counts if pair[0] <= room])
    batches = (1, 2, 2, 3, 1, 5) if "B" in settings.layout or ragged else (1,)
    fitting = [n for n in batches if n * heads <= (2 if form == "long cache" else room)] or [1]
    batch = pick("batch", batches, ([n for n in fitting if n > 1] or [2]) if ragged else fitting)

    widths = usual = sorted(settings.widths)
    if large and settings.widths is WIDTHS:
        rows = batch * heads * n_keys
        widest = min(MOST_KEYS // rows, max(64, MOST_PRODUCTS // (rows * n_queries)))
        widths, usual = ALL_WIDTHS, [width for width in WIDE if width <= widest] or [8]
        if form == "long cache" and rows <= 33_000:
            usual = [*usual * 2, 128]  # as models have it; most such cases are forward only
    width = pick("width", widths, usual)
    alike = settings.same_widths or pick("widths", ("equal", "unequal")) == "equal"
    value_width = width if alike else pick("value width", widths, usual)
    return Sizes(batch, heads, key_heads, n_queries, n_keys, width, value_width)


def affords_gradients(pick: Picker, n: Sizes) -> bool:
    """To judge dk and dv of a long cache of wide heads takes seconds, so only some cases do."""
    if n.batch * n.heads * n.keys * max(n.width, n.value_width) <= 3 * MOST_KEYS:
        return True
    return pick("passes", ("both", *["forward"] * 5)) == "both"


def pick_lengths(
    pick: Picker, n: Sizes, settings: Settings, ragged: str
) -> tuple[tuple[int, int], ...]:
    """(queries, keys) of each sequence in a ragged batch. One of them has the full sizes."""
    pattern = pick("sequences", SEQUENCES)
    rng = np.random.default_rng(n)  # so that cases of one size differ only in their order

    def shorter(longest: int) -> int:
        edges = [length for length in ALL_LENGTHS if length <= longest]
        if settings.lengths is not LENGTHS:
            return int(rng.choice([length for length in settings.lengths if length <= longest]))
        if pattern in ("one short", "tile edges"):
            return 1 if pattern == "one short" else int(rng.choice(edges[-8:]))
        return int(rng.integers(longest)) + 1

    lengths = [(n.queries, n.keys)]
    for index in range(1, n.batch):
        keys = shorter(n.keys)
        if ragged == "keys" or settings.query_lengths is not None:
            queries, keys = n.queries, min(max(keys, n.queries), n.keys)
        else:
            queries = keys if n.queries == n.keys else shorter(n.queries)
        if index == 1 and pattern.startswith("no ") and settings.lengths is LENGTHS:
            no_keys = pattern == "no keys" or settings.same_lengths
            no_queries = ragged == "both" and (pattern == "no queries" or settings.same_lengths)
            queries, keys = 0 if no_queries else queries, 0 if no_keys else keys
        lengths.append(lengths[0] if pattern == "equal" else (queries, keys))
    return tuple(lengths[index] for index in pick.rng("sequences").permutation(n.batch))


def _small_lengths(pick: Picker, form: str, settings: Settings) -> tuple[int, int]:
    lengths, unlimited = sorted(settings.lengths), settings.lengths is LENGTHS
    if form in ("decoding", "few keys") and unlimited and not settings.same_lengths:
        n_keys = pick("keys", LONG if form == "decoding" else (1, 2, 2, 5))
        return pick("queries", (1, 1, 2, 5) if form == "decoding" else LONG), n_keys
    n_keys = pick("keys", lengths[: len(lengths) // 2 + 1] if form == "many heads" else lengths)
    squares = ("equal", "unequal", "unequal") if n_keys < CACHES[0] - 1 else ("unequal",)
    if settings.same_lengths or pick("lengths", squares) == "equal":
        return n_keys, n_keys
    fitting = [n for n in lengths if n * n_keys <= MOST_SCORES[0]]
    return pick("queries", fitting or lengths[:1]), n_keys


def _large_lengths(pick: Picker, form: str, settings: Settings) -> tuple[int, int]:
    lengths = ALL_LENGTHS if settings.lengths is LENGTHS else sorted(settings.lengths)
    if form == "long cache":
        few = [n for n in (1, 1, 1, 2, 4) if n in lengths] or lengths[:1]
        n_keys = pick("keys", lengths, _caches(settings))
        return pick("queries", [n for n in lengths if n <= few[-1]], few), n_keys
    # A long cache must not shrink into a square.
    lengths = [n for n in lengths if n <= max(_tiled(settings))]
    n_keys = pick("keys", lengths, _tiled(settings))
    if settings.same_lengths or pick("lengths", ("equal", "unequal")) == "equal":
        return n_keys, n_keys
    return pick("queries", lengths, _tiled(settings)), n_keys


def _tiled(settings: Settings) -> list[int]:
    given = TILED if settings.lengths is LENGTHS else settings.lengths
    return [n for n in given if TILED[0] <= n < CACHES[0] - 1]


def _caches(settings: Settings) -> list[int]:
    given = CACHES if settings.lengths is LENGTHS else settings.lengths
    return [n for n in given if n >= CACHES[0] - 1]


def _head_counts(form: str, settings: Settings) -> list[tuple[int, int]]:
    """(query heads, key heads)"""
    if "H" not in settings.layout:
        return [(1, 1)]
    if form == "many heads":
        grouped = [(8, 1), (14, 2), (32, 8)] * settings.grouped
        return [(1, 1), (5, 5), (9, 9), (12, 12), (17, 17), (33, 33), *grouped]
    if form == "long cache":
        return [(1, 1), (2, 2), *[(2, 1), (4, 2)] * settings.grouped]
    grouped = [(2, 1), (4, 2), (4, 2), (6, 2), (6, 3)] * settings.grouped
    return [(1, 1), (2, 2), (3, 3), (2, 2), (4, 4), *grouped]
