"""Train the encoder-decoder on sentence pairs, and translate with beam search."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from refbn import nn
from refbn.applications.translation.corpus import Corpus
from refbn.applications.translation.vocabulary import END, PAD, START, Vocabulary, learn_vocabulary
from refbn.errors import InputError, notify, require_count
from refbn.learning.loop import Recipe, State, descend
from refbn.nn.layer import Array
from refbn.progress import Progress, steps

MAX_PIECES = 200  # in a sentence
HEADS, DROPOUT, SMOOTHING, RATE = 4, 0.1, 0.1, 4e-3
# name: (least, most)
LIMITS = {
    "vocabulary": (20, 32_000),
    "width": (HEADS, 512),
    "blocks": (1, 8),
    "epochs": (1, 10_000),
}
LIMITS |= {"batch": (1, 20_000), "seed": (0, 2**63)}


@dataclass(frozen=True)
class Settings:
    vocabulary: int = 4000  # pieces, for both languages together
    width: int = 128
    blocks: int = 3  # in the encoder, and again in the decoder
    epochs: int = 5
    batch: int = 1500  # pieces on each side, padding included
    seed: int = 0

    def __post_init__(self) -> None:
        for name, (least, most) in LIMITS.items():
            require_count(name, getattr(self, name), least, most)
        if self.width % HEADS:
            raise InputError(f"{HEADS} heads do not divide the width {self.width}")


@dataclass(frozen=True, eq=False)
class Translator:
    vocabulary: Vocabulary
    settings: Settings
    weights: nn.Transformer

    def translate(
        self, lines: Sequence[str], beam: int, progress: Progress | None = None
    ) -> list[str]:
        sources = [self.vocabulary.encode(line) for line in lines]
        for number, source in enumerate(sources, start=1):
            if len(source) > MAX_PIECES:
                raise InputError(
                    f"line {number} has over {MAX_PIECES} pieces; give a sentence a line"
                )

        def best(source: list[int]) -> Array:
            options = {"end": END, "width": beam, "length_penalty": 1}
            room = 2 * len(source) + 10
            beams = nn.beam_search(self.weights, [START], room, source=[*source, END], **options)
            return beams[0][0]

        return [
            self.vocabulary.decode(best(each)) if each else "" for each in steps(sources, progress)
        ]


def initial(n_pieces: int, settings: Settings) -> nn.Transformer:
    """One embedding serves both languages and the output."""
    width, blocks, rng = settings.width, settings.blocks, np.random.default_rng([settings.seed, 0])
    p = nn.init_transformer(
        n_pieces, width, blocks, HEADS, encoder_blocks=blocks, hidden=2 * width, rng=rng
    )
    return nn.as_dtype(p, np.float32)


def training(
    corpus: Corpus, settings: Settings, progress: Progress | None = None
) -> Iterator[Translator]:
    """The translator after each step."""
    vocabulary = learn_vocabulary(itertools.chain(*corpus), settings.vocabulary)
    encoded = [[*map(vocabulary.encode, pair)] for pair in zip(*corpus, strict=True)]
    pairs = [pair for pair in encoded if all(0 < len(side) <= MAX_PIECES for side in pair)]
    if not pairs:
        raise InputError(f"no pair has from 1 to {MAX_PIECES} pieces on each side")
    if left_out := len(encoded) - len(pairs):
        notify(f"pairs with an empty side or over {MAX_PIECES} pieces are left out: {left_out:,}")
    lengths = np.array([max(map(len, pair)) + 1 for pair in pairs])
    rng = np.random.default_rng(settings.seed)
    plan = [batch for _ in range(settings.epochs) for batch in _epoch(lengths, settings.batch, rng)]
    waiting = iter(plan)

    def objective(p: nn.Transformer, rng: np.random.Generator) -> tuple[Array, nn.Transformer]:
        batch = [pairs[i] for i in next(waiting)]
        source = _padded([[*pair[0], END] for pair in batch])
        target = _padded([[START, *pair[1], END] for pair in batch])
        drop = nn.dropper(DROPOUT, rng=rng)
        logits, backward = nn.transformer(
            p, target[:, :-1], source=source, source_valid=source != PAD, drop=drop
        )
        value, back_loss = nn.cross_entropy(logits, target[:, 1:], smoothing=SMOOTHING, ignore=PAD)
        return value, backward(back_loss(1.0))

    recipe = Recipe(
        len(plan), RATE, settings.seed, "muon", warmup=len(plan) // 20, weight_decay=0.05
    )
    start = State(initial(len(vocabulary.pieces), settings))
    for state in descend(start, objective, recipe, progress):
        yield Translator(vocabulary, settings, state.parameters)


def _epoch(lengths: Array, budget: int, rng: np.random.Generator) -> list[list[int]]:
    """Every pair once, in shuffled batches of similar lengths, so that little is padding."""
    batches: list[list[int]] = [[]]
    longest = 0
    for i in np.argsort(lengths + 2 * rng.random(len(lengths))).tolist():
        if batches[-1] and (len(batches[-1]) + 1) * max(longest, lengths[i]) > budget:
            batches.append([])
        batches[-1].append(i)
        longest = max(longest, lengths[i])
    return [batches[i] for i in rng.permutation(len(batches))]


def _padded(sentences: list[list[int]]) -> Array:
    return np.array(list(itertools.zip_longest(*sentences, fillvalue=PAD))).T
