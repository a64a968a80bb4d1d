"""The general construction with the edges in the prompt, so that one set of weights serves all."""

from refbn.emulation.counting.general import General
from refbn.emulation.prompt import value_meanings
from refbn.emulation.wiring import Layout, Wire


class AnyGraph(General):
    reads_parents = True

    def edges(self, x: Layout, gates: Layout) -> Wire:
        """A parent's mark shuts the gates that would erase its values."""
        variable, _ = value_meanings(self.graph.sizes)
        return x.parents[variable], gates.not_parent, -1
