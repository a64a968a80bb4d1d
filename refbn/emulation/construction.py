"""Models whose weights are written from the graph. A new kind is a folder, and a line here."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, TypeVar

from refbn.bayes.counting import MAX_PRIOR
from refbn.bayes.graph import Graph
from refbn.emulation.counting.design import ANY_GRAPH, GENERAL, PAPER
from refbn.emulation.design import Design, Kind
from refbn.emulation.editing import fingerprint
from refbn.emulation.em.design import EM
from refbn.emulation.model import Model
from refbn.emulation.proof import EPSILON, MAX_ROWS, MAX_SHARPNESS, Proof
from refbn.emulation.structure.design import STRUCTURE
from refbn.emulation.transformer import Weights
from refbn.errors import InputError, listing, require_count, require_number, require_type

CONSTRUCTIONS: dict[str, Kind] = {
    "general": GENERAL,
    "paper": PAPER,
    "any-graph": ANY_GRAPH,
    "em": EM,
    "structure": STRUCTURE,
}
MIN_PRIOR = 1e-300  # near the subnormal numbers, its weight loses the digits that the bound needs

Part = TypeVar("Part", Proof, Design)


@dataclass(frozen=True, eq=False, repr=False)
class Construction(Model):
    """A model whose weights were written down from the graph, with a proof of what it computes."""

    kind: str
    sharpness: float
    epsilon: float
    prior: float
    max_rows: int
    slices: dict[str, slice]  # the named parts of the residual stream
    max_parents: int | None = field(default=None, kw_only=True)
    ess: float | None = field(default=None, kw_only=True)
    _proven: str | None = field(default=None, kw_only=True)  # what it was when it was built

    @property
    def design(self) -> Design:
        """The proof is about the weights as built, so any edit, even in place, drops it."""
        kind = CONSTRUCTIONS[self.kind]
        proof = _from_settings(kind.proof, vars(self))
        holds = self._proven == _subject_of(proof, self.weights)
        known = {"proof": proof} if holds else {"edited_from": proof}
        return _from_settings(kind.design, {**vars(self), **known})

    def with_weights(self, weights: Weights | Mapping[str, Any]) -> Self:
        """The same model on other weights, all or some by name. It claims no bound."""
        return replace(super().with_weights(weights), _proven=None)

    def with_graph(self, graph: Graph) -> "Construction":
        """The very same weights, for other edges between the same variables."""
        if not self.weights.reads_parents:
            raise InputError('these weights hold their graph; construct with kind="any-graph"')
        if list(require_type(graph, Graph).states.items()) != list(self.graph.states.items()):
            raise InputError("the graph must have the same variables and states, in the same order")
        return replace(self, graph=graph)

    def __repr__(self) -> str:
        state = f"sharpness {self.sharpness:g}" if self.design.proof else "edited"
        return f"<Construction {self.kind!r} for {len(self.graph.names)} variables, {state}>"


class Slices(dict[str, slice]):
    """The slice log_weight also answers to its released name, sink."""

    def __missing__(self, name: str) -> slice:
        if name != "sink":
            raise KeyError(name)
        return self["log_weight"]

    def __contains__(self, name: object) -> bool:
        return super().__contains__("log_weight" if name == "sink" else name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (dict.get skips __missing__)


def construct(
    graph: Graph,
    *,
    kind: str = "general",
    epsilon: float = EPSILON,
    prior: float = 0.0,
    max_rows: int = MAX_ROWS,
    sharpness: float | None = None,
    max_parents: int | None = None,
    ess: float | None = None,
) -> Construction:
    """A transformer within epsilon of fit(graph, rows, prior=prior) on any max_rows rows or fewer.

    It is built from the graph alone. Giving a sharpness overrides the one that epsilon calls for;
    model.bound then says what is left of the promise. With kind="em" it runs EM, and step_bound
    is the promise. With kind="structure" it reads no edge, and averages over the sets of at most
    max_parents earlier variables, under the BDeu prior of ess rows. For those two kinds rounding
    is above 1e-12, so epsilon only sets the sharpness.
    """
    require_type(graph, Graph)
    require_number("epsilon", epsilon, least=1e-300, most=1)
    require_number("prior", prior, most=MAX_PRIOR)
    if 0 < prior < MIN_PRIOR:
        raise InputError(f"prior must be 0 or at least {MIN_PRIOR:g}, not {prior!r}")
    require_count("max_rows", max_rows)
    if sharpness is not None:
        require_number("sharpness", sharpness, most=MAX_SHARPNESS)
    if not isinstance(kind, str) or kind not in CONSTRUCTIONS:
        raise InputError(f"the construction must be one of {listing(CONSTRUCTIONS)}, not {kind!r}")

    own = _own_settings(kind, max_parents=max_parents, ess=ess)
    proof = CONSTRUCTIONS[kind].proof(
        graph, kind, float(epsilon), float(prior), int(max_rows), float(sharpness or 0), **own
    )
    proof = proof.sharpened() if sharpness is None else proof
    weights = proof.weights()
    if sharpness is None:
        proof.check_epsilon()
    slices, proven = Slices(proof.stream().slices), _subject_of(proof, weights)
    return Construction(**vars(proof), weights=weights, slices=slices, _proven=proven)


def _own_settings(kind: str, **settings: Any) -> dict[str, Any]:
    """Those that were given, of the settings that only some kinds take."""
    given = {name: value for name, value in settings.items() if value is not None}
    for name in given:
        takers = [other for other, each in CONSTRUCTIONS.items() if name in _names(each.proof)]
        if kind not in takers:
            raise InputError(f"{name} is for the construction {listing(takers)}, not for {kind!r}")
    return given


def _names(part: type[Proof | Design]) -> list[str]:
    return [each.name for each in fields(part)]


def _from_settings(part: type[Part], settings: Mapping[str, Any]) -> Part:
    """A proof or a design, from those of the settings that it has a field for."""
    return part(**{name: settings[name] for name in _names(part) if settings.get(name) is not None})


def _subject_of(proof: Proof, weights: Weights) -> str:
    """A text that changes with the weights, the settings, and the graph that they hold."""
    edges = None if weights.reads_parents else proof.graph.parents
    built_from = {**vars(proof), "graph": (proof.graph.sizes, edges)}
    return f"{zlib.crc32(ascii(built_from).encode())} {fingerprint(weights)}"
