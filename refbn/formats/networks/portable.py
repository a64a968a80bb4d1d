"""Names that other programs read in a BIF file: pgmpy, and pyAgrum, which is the stricter."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence

from refbn.bayes.bins import interval, write_end
from refbn.bayes.graph import Graph
from refbn.bayes.network import Network
from refbn.errors import notify

KEYWORD = re.compile(r"(?i)network|variable|probability|property|type|discrete|table|default")
_NAME = re.compile(r"(?![0-9]++[eE][0-9])[0-9]*+[A-Za-z_][A-Za-z0-9_.-]*+")
_SIGNS = {"<=": "le", ">=": "ge", "<": "lt", ">": "gt", "=": "eq", "+": "plus", "%": "percent"}


def is_portable_variable(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not KEYWORD.fullmatch(name)


def is_portable_state(name: str) -> bool:
    return is_portable_variable(name) or bool(re.fullmatch("-?[0-9]+", name))


def with_portable_names(network: Network) -> Network:
    """The same tables. Each name that changes is in a notice."""
    graph = network.graph
    new = _renamed(graph.names, is_portable_variable, "variables")
    states = {
        new[name]: list(_renamed(own, is_portable_state, f"states of {name!r}").values())
        for name, own in graph.states.items()
    }
    parents = {new[name]: [new[each] for each in own] for name, own in graph.parents.items()}
    return Network(Graph(states, parents), {new[name]: t for name, t in network.tables.items()})


def _renamed(names: Sequence[str], is_portable: Callable[[str], bool], what: str) -> dict[str, str]:
    taken, new = set(filter(is_portable, names)), {name: name for name in names}
    for name in itertools.filterfalse(is_portable, names):
        word = _as_word(name)
        word = word if is_portable_variable(word) else f"x_{word}"
        numbered = itertools.chain([word], (f"{word}_{n}" for n in itertools.count(2)))
        new[name] = next(each for each in numbered if each not in taken)
        taken.add(new[name])
    if changes := [f"{name!r} to {word}" for name, word in new.items() if name != word]:
        has_bins = any(map(interval, names))
        loss = "; numbers and dates no longer find these bins" * has_bins
        notify(f"{what} are renamed: {', '.join(changes)}{loss}")
    return new


def _as_word(name: str) -> str:
    if ends := interval(name):
        low, high = (write_end(end, ends.has_dates) for end in (ends.low, ends.high))
        name = f"over {low}" * (low != "-inf") + f" up to {high}" * (high != "inf")
    name = re.sub(r"(?<![\w.])-(?=\.?\d)", " minus ", name)
    name = re.sub("[<>]=|[<>=+%]", lambda sign: f" {_SIGNS[sign[0]]} ", name)
    unaccented = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    return "_".join(re.findall(r"[A-Za-z0-9_.-]++", unaccented))
