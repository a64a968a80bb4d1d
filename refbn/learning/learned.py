"""What every kind of trained model supplies, besides its design."""

from abc import ABC, abstractmethod
from typing import Any, Self

from refbn.bayes.graph import Graph
from refbn.emulation.model import Model
from refbn.nn.layer import Array


class Learned(Model, ABC):
    settings: Any  # a dataclass, with `steps` and the name of the `loss`
    losses: Array  # of each step so far
    earlier_steps: int = 0  # of the runs that this one started from

    @property
    @abstractmethod
    def trained_graph(self) -> Graph | None:
        """The one graph that it serves, or None if it serves every graph.

        :meta private:
        """

    @abstractmethod
    def with_graph(self, graph: Graph) -> Self:
        """The same weights for this graph, if they fit it."""
