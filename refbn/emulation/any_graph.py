"""The general construction with the edges in the prompt, so that one set of weights serves all."""

from dataclasses import replace

from refbn.emulation.description import Description
from refbn.emulation.general import NOTES, General
from refbn.emulation.prompt import value_meanings
from refbn.emulation.transformer import Weights
from refbn.emulation.wiring import Layout, Wire


class AnyGraph(General):
    reads_parents = True

    def edges(self, x: Layout, gates: Layout) -> Wire:
        """A parent's mark shuts the gates that would erase its values."""
        variable, _ = value_meanings(self.graph.sizes)
        return x.parents[variable], gates.not_parent, -1

    def describe(self, weights: Weights) -> Description:
        notes = {**NOTES, "1 up": "No edge is here: the prompt has them."}
        return replace(super().describe(weights), notes=notes)
