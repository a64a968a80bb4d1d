"""A translator as an .npz file. docs/formats.md describes it."""

from dataclasses import asdict

from refbn import nn
from refbn.applications.translation.translator import LIMITS, Settings, Translator, initial
from refbn.applications.translation.vocabulary import Vocabulary
from refbn.errors import InputError, listing, located
from refbn.formats.arrays import read_archive, require_all_taken, take_like, write_archive
from refbn.formats.documents import require_version
from refbn.formats.source import Path, label

FORMAT, KIND = 1, "refbn translator"


def save_translator(translator: Translator, path: Path) -> None:
    pieces = {"letters": translator.vocabulary.letters, "merges": translator.vocabulary.merges}
    about = {"format": FORMAT, "kind": KIND, "settings": asdict(translator.settings), **pieces}
    write_archive(path, about, nn.named_arrays({"weights": translator.weights}))


def load_translator(path: Path) -> Translator:
    with located(label(path)):
        about, arrays = read_archive(path, KIND)
        require_version(about.get("format"), FORMAT)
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
        vocabulary = Vocabulary(letters, list(map(tuple, merges)))
        blank = {"weights": initial(len(vocabulary.pieces), settings)}
        weights = take_like(arrays, blank)["weights"]
        require_all_taken(arrays)
    return Translator(vocabulary, settings, weights)
