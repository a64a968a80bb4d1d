"""Mistakes about where the inputs lie in memory. These get the call itself, not its meaning."""

from functools import partial

import numpy as np

from refbn.nn.layer import Array
from refbn.oracle.attention.conventions import Settings
from refbn.oracle.attention.interfaces import BATCH, PAGED, Interface
from refbn.oracle.attention.meaning import evaluate
from refbn.oracle.attention.serving import paged_attention
from refbn.oracle.engine.arrays import as_if_contiguous
from refbn.oracle.engine.kind import Case, Mistake


def misreadings(interface: Interface, settings: Settings) -> dict[str, Mistake]:
    if interface is PAGED:
        slips = {
            "order": "the page table is ignored: pages are read in order",
            "first row": "the first sequence's pages are used for all",
            "whole pages": "the last page is read whole, past the sequence's length",
            "longest": "every sequence is taken to be as long as the longest",
        }
        return {label: partial(_paged, settings, slip) for slip, label in slips.items()}
    label = "strides are ignored (to declare that, set contiguous=True)"
    return {label: partial(_contiguous, settings)} if interface is BATCH else {}


def _contiguous(settings: Settings, call: Case) -> Array:
    exact = call.exact()
    for name, array in call.inputs.items():
        settings.arrange(name, exact[name])[...] = as_if_contiguous(array)
    return evaluate(exact)["out"]


def _paged(settings: Settings, slip: str, call: Case) -> Array:
    exact, table, lengths = call.exact(), call["page_table"], call["lengths"]
    order = [settings.page_layout.index(axis) for axis in "PLHD"]
    k, v = (call[name].transpose(order) for name in ("k_pages", "v_pages"))
    size = k.shape[1]
    tables = {
        "order": np.arange(table.size).reshape(table.shape),
        "first row": 0 * table + table[0],
    }
    wrong = {"whole pages": -(-lengths // size) * size, "longest": 0 * lengths + lengths.max()}
    options = {x: exact[x] for x in ("causal", "scale", "window", "softcap", "sinks")}
    table, lengths = tables.get(slip, table), wrong.get(slip, lengths)
    options["align"] = settings.align
    return paged_attention(exact["q"], k, v, table, lengths, **options)
