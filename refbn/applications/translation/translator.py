"""The encoder-decoder: its settings, translation with beam search, and its checkpoint."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from refbn import nn, training
from refbn.applications.translation.corpus import as_sentences
from refbn.applications.translation.vocabulary import END, START, Vocabulary
from refbn.errors import InputError, listing, notify, require_count, require_type
from refbn.formats.source import Path, label
from refbn.nn.layer import Array
from refbn.progress import Progress, steps

KIND = "refbn translator"
MAX_PIECES = 200  # in a sentence
HEADS, MAX_BEAM = 4, 100
# name: (least, most)
LIMITS = {
    "vocabulary": (20, 32_000),
    "width": (HEADS, 512),
    "blocks": (1, 8),
    "epochs": (1, 10_000),
    "batch": (1, 20_000),
    "seed": (0, 2**63),
}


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


@dataclass(frozen=True, eq=False, repr=False)
class Translator:
    """A trained encoder-decoder, which `train_translator` and `load_translator` give.

    Attributes:
        vocabulary: The pieces of words, which the two languages share.
        settings: The settings that it was trained with.
        weights: Its parameters, as a `refbn.nn.Transformer`.
    """

    vocabulary: Vocabulary
    settings: Settings
    weights: nn.Transformer

    def __repr__(self) -> str:
        return (
            f"<Translator of {len(self.vocabulary.pieces):,} pieces, width {self.settings.width}>"
        )

    def translate(
        self, lines: Sequence[str], *, beam: int = 4, progress: Progress | None = None
    ) -> list[str]:
        """Translate each line by beam search, and return the translations in lower case.

        Args:
            lines: A list of sentences, each of at most 200 pieces.
            beam: How many partial translations the search keeps, up to 100. With 1 it is greedy.
            progress: Is called with (lines done, lines in all).
        """
        require_count("beam", beam, least=1, most=MAX_BEAM)
        sources = encode_lines(self.vocabulary, as_sentences("lines", lines))

        def best(source: list[int]) -> Array:
            options: dict[str, Any] = {"end": END, "width": beam, "length_penalty": 1}
            room = 2 * len(source) + 10
            beams = nn.beam_search(self.weights, [START], room, source=[*source, END], **options)
            return beams[0][0]

        return [
            self.vocabulary.decode(best(each)) if each else "" for each in steps(sources, progress)
        ]


def encode_lines(vocabulary: Vocabulary, lines: Sequence[str]) -> list[list[int]]:
    sources = [vocabulary.encode(line) for line in lines]
    for number, source in enumerate(sources, start=1):
        if len(source) > MAX_PIECES:
            raise InputError(
                f"line {number} has over {MAX_PIECES} pieces (tokens); put one sentence on each "
                "line"
            )
    return sources


def initial(n_pieces: int, settings: Settings) -> nn.Transformer:
    """One embedding serves both languages and the output."""
    width, blocks, rng = settings.width, settings.blocks, np.random.default_rng([settings.seed, 0])
    p = nn.init_transformer(
        n_pieces, width, blocks, HEADS, encoder_blocks=blocks, hidden=2 * width, rng=rng
    )
    return nn.as_dtype(p, np.float32)


def save_translator(translator: Translator, path: Path) -> None:
    """Write a `translator` to `path` as a checkpoint, which `load_translator` reads."""
    require_type(translator, Translator)
    about = about_translator(translator.vocabulary, translator.settings)
    training.save(path, translator.weights, about=about, kind=KIND)


def load_translator(path: Path) -> Translator:
    """Read a `Translator` from the checkpoint at `path`. An unfinished run gives a notice."""

    def blank(about: dict[str, Any]) -> nn.Transformer:
        vocabulary, settings = _vocabulary_and_settings(about)
        return initial(len(vocabulary.pieces), settings)

    found = training.load(path, blank, kind=KIND)
    if found.resumable:
        notify(f"{label(path)} is only trained to step {found.state.step:,}")
    return Translator(*_vocabulary_and_settings(found.about), found.parameters)


def about_translator(vocabulary: Vocabulary, settings: Settings) -> dict[str, Any]:
    """The settings and the vocabulary say which arrays a checkpoint holds."""
    return {
        "settings": asdict(settings),
        "letters": vocabulary.letters,
        "merges": vocabulary.merges,
    }


def _vocabulary_and_settings(about: dict[str, Any]) -> tuple[Vocabulary, Settings]:
    given, letters, merges = map(about.get, ("settings", "letters", "merges"))
    if not isinstance(given, dict) or set(given) != set(LIMITS):
        raise InputError(f"its settings must be exactly {listing(LIMITS)}")
    settings = Settings(**given)
    if not (
        isinstance(letters, list)
        and isinstance(merges, list)
        and len(letters) + len(merges) <= settings.vocabulary
        and all(isinstance(pair, list) and len(pair) == 2 for pair in merges)
        and all(isinstance(piece, str) for each in (letters, *merges) for piece in each)
    ):
        raise InputError("its vocabulary must be a list of letters and a list of pairs")
    return Vocabulary(letters, list(map(tuple, merges))), settings
