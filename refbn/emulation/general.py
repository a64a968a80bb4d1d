"""The general construction: any state counts, missing values, unseen parents and a prior.

The residual stream is the prompt's three slices and three more, K being the largest state count:

    sink    1   added to a token's score when the query looks at it
    label   K   what the token votes for
    answer  K   the weighted mean of the votes

Every matching row votes for its own state with weight 1, and the query votes for the uniform
distribution with weight alpha. Any other row has weight exp(-sharpness) at most. So

    answer = (counts + alpha / states + leak) / (matches + alpha + total leak)

A matrix is written as wires (from, to, weight), which add weight * x[from] to y[to]. A slice's name
is the array of its positions, so (values, erase, 1) joins value i to unit i, for every i.
"""

import numpy as np

from refbn import nn
from refbn.bayes.graph import Graph
from refbn.emulation.prompt import lay_out, prompt_widths, value_meanings
from refbn.emulation.transformer import Weights
from refbn.emulation.wiring import indices, no_attention, no_feed_forward, parent_pairs, wire
from refbn.nn.layer import Array


def general_slices(graph: Graph, any_graph: bool) -> dict[str, slice]:
    k = max(graph.sizes)
    return lay_out(**prompt_widths(graph, mark_parents=any_graph), sink=1, label=k, answer=k)


def general_units(graph: Graph) -> dict[str, slice]:
    """Block 1 has four groups of ReLU units. On inputs of 0 and 1, each unit is a logic gate."""
    s, m = sum(graph.sizes), len(graph.names)
    return lay_out(erase=s, own=s, asking=m, lacking=m)


def general_weights(graph: Graph, sharpness: float, alpha: Array, any_graph: bool) -> Weights:
    """alpha (M,) is the weight that the query gives itself, for each target.

    With any_graph, the prompt says who the parents are, and no weight depends on an edge.
    """
    values, target, flag, *parents, sink, label, answer = indices(general_slices(graph, any_graph))
    variable, state = value_meanings(graph)  # value i says that variable[i] is in state[i]
    width, from_prompt = answer[-1] + 1, np.arange(sink[0])
    read_in = wire(len(from_prompt), width, (from_prompt, from_prompt, 1))

    erase, own, asking, lacking = indices(general_units(graph))
    child, entry = parent_pairs(graph, variable)  # the edges: value `entry` is a parent of `child`
    unless_parent = (target[child], erase[entry], -1)
    if any_graph:
        unless_parent = (parents[0][variable], erase, -1)
    bias = np.zeros(lacking[-1] + 1)
    bias[own] = bias[asking] = -1  # so these need both of their inputs
    up = wire(
        width,
        len(bias),
        # erase_i = value i, unless it belongs to a parent of the target
        (values, erase, 1),
        unless_parent,
        # own_i = value i, if it belongs to the target
        (values, own, 1),
        (target[variable], own, 1),
        # asking_m = this is the query, and m is the target
        (flag, asking, 1),
        (target, asking, 1),
        # lacking_m = m is the target, this is a context row, and it has no value for m
        (target, lacking, 1),
        (flag, lacking, -1),
        (values, lacking[variable], -1),
        bias=bias,
    )
    uniform = 1 / np.array(graph.sizes)[variable]
    down = wire(
        len(bias),
        width,
        # an erased value is taken away, and the target's own value becomes the label
        (erase, values, -1),
        (own, label[state], 1),
        # the query votes for every state of the target, with weight alpha
        (asking[variable], label[state], uniform),
        (asking, sink, np.log(alpha)),
        # so does a row that lacks the target, but it counts as a row that does not match
        (lacking[variable], label[state], uniform),
        (lacking, sink, -sharpness),
    )

    # Block 2 is one head: score = sharpness * (values . values) + query's flag * key's sink.
    same, extra = indices(lay_out(values=len(values), sink=1))  # the parts of a query or a key
    key_width, k, votes = len(values) + 1, len(label), np.arange(len(label))
    match = nn.MultiHead(
        query=wire(width, key_width, (values, same, sharpness), (flag, extra, 1)),
        key=wire(width, key_width, (values, same, 1), (sink, extra, 1)),
        value=wire(width, k, (label, votes, 1)),
        out=wire(k, width, (votes, answer, 1)),
    )

    select = nn.FeedForward(up, down)
    blocks = nn.Block(no_attention(width), select), nn.Block(match, no_feed_forward(width))
    read_out = wire(width, k, (answer, votes, 1))
    return Weights(read_in, blocks, read_out, reads_parents=any_graph)
