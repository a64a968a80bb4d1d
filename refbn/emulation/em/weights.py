"""The EM construction: two blocks, looped, where each loop is one step of EM.

A completion is one way to fill in a row's gaps. Each has a token, which tokens.py describes.

    block  attention                                    feed-forward
    E      total = sum of exp(joint) over its own row   log_weight = joint - ln total
    M      probabilities = for each variable, the       joint = sum of ln probabilities,
           weighted mean of its values, over the                at the token's own values
           tokens with the same parents

In M the start token is the prior: it matches every token, and votes for the uniform distribution.
Each feed-forward also clears the slices that the other block is about to write.
"""

import math

import numpy as np

from refbn import nn
from refbn.emulation import circuits
from refbn.emulation.circuits import (
    Head,
    Ladder,
    add,
    attention_heads,
    clear,
    gelu_feed_forward,
    match,
    sum_head,
)
from refbn.emulation.em.tokens import (
    LEAST_PROBABILITY,
    MAX_COMPLETIONS,
    USE_PLAIN_EM,
    stream_layout,
    token_widths,
)
from refbn.emulation.prompt import value_meanings
from refbn.emulation.proof import Proof
from refbn.emulation.transformer import Weights
from refbn.emulation.wiring import Layout, wire
from refbn.errors import InputError, notify

LEAST_PRIOR = 1e-100  # a logarithm needs some prior; this one changes no count that data supports
MAX_UNITS = 2_000_000
LEAST = LEAST_PROBABILITY / 2  # the smallest number that the stream must hold exactly
ROW_LADDER = Ladder(LEAST, 2)


def pseudo_count(prior: float) -> float:
    return max(prior, LEAST_PRIOR)


class LoopedEM(Proof):
    def stream(self) -> Layout:
        return stream_layout(self.graph)

    def table_ladder(self) -> Ladder:
        """The logarithm for table entries. Its range reaches the least that they can be."""
        prior = pseudo_count(self.prior)
        return Ladder(prior / (self.max_rows + prior * max(self.graph.sizes)) / 2, 2)

    def weights(self) -> Weights:
        graph, x, c = self.graph, self.stream(), self.sharpness
        ladder, s = self.table_ladder(), sum(graph.sizes)
        if (units := s * (len(ladder.rungs) + 1)) > MAX_UNITS:
            raise InputError(
                f"for {s:,} states the transformer needs {units:,} units, and the limit is "
                f"{MAX_UNITS:,}; a prior needs fewer. {USE_PLAIN_EM}"
            )
        if 0 < self.prior < LEAST_PRIOR:
            notify(
                f"the prior {self.prior:g} is raised to {LEAST_PRIOR:g}, the least that this "
                "construction's logarithm reaches"
            )
        variable, _ = value_meanings(graph.sizes)
        prompt = Layout("prompt", **token_widths(graph))
        read_in = wire(
            prompt,
            x,
            *((part, getattr(x, part.name), 1) for part in prompt),
            # 1 - values and 1 - row, which the start token leaves at 0 so that it matches all
            (prompt.values, x.other_values, -1),
            (prompt.start.repeat(s), x.other_values, -1),
            (prompt.row, x.other_row, -1),
            (prompt.start.repeat(len(x.row)), x.other_row, -1),
            # the start token votes for the uniform distribution
            (prompt.start.repeat(s), x.values, 1 / np.array(graph.sizes)[variable]),
            bias=[(x.one, 1), (x.other_values, 1), (x.other_row, 1)],
        )

        # A completion has one of the two states of a bit, and the start token neither.
        same_row = [match(x.row, x.other_row, c), (1, x.one, x.joint)]
        total = sum_head(same_row, x.one, x.start, values=x.row[[0, 1]], into=x.total.repeat(2))
        expect = nn.Block(
            attention_heads(x, [total]),
            gelu_feed_forward(
                x,
                ln_total=ROW_LADDER.logarithm(x.total, x.log_weight, [x.start, x.flag], factor=-1),
                copy_joint=add(x.joint, x.log_weight, least=LEAST),
                clear_joint=clear(x.joint, LEAST),
                clear_probabilities=clear(x.probabilities, LEAST),
            ),
        )

        def table_head(name: str) -> Head:
            own = np.flatnonzero(variable == graph.column(name))
            columns = [graph.column(parent) for parent in graph.parents[name]]
            parents = np.flatnonzero(np.isin(variable, columns))
            score = [
                match(x.values[parents], x.other_values[parents], c),
                (1, x.one, x.log_weight),
                (math.log(pseudo_count(self.prior) * len(own)), x.one, x.start),
            ]
            return Head(score, average=x.values[own], into=x.probabilities[own])

        not_its_own = [x.other_values, x.start.repeat(s), x.flag.repeat(s)]
        maximise = nn.Block(
            attention_heads(x, [table_head(name) for name in graph.names]),
            gelu_feed_forward(
                x,
                ln_probabilities=ladder.logarithm(x.probabilities, x.joint.repeat(s), not_its_own),
                clear_total=clear(x.total, LEAST),
                clear_log_weight=clear(x.log_weight, LEAST),
            ),
        )

        states = Layout("read-out", states=s)
        return Weights(
            read_in, (expect, maximise), wire(x, states, (x.probabilities, states.whole, 1))
        )

    def log_leak_factor(self) -> float:
        return -math.log(LEAST_PROBABILITY)

    def step_bound(self, n_rows: int) -> float:
        """Bound the error in the completions' weights, and so in their weighted mean.

        There is no `bound` for many loops, since EM need not shrink an error.
        """
        in_sum = circuits.sum_error(MAX_COMPLETIONS, 2 * n_rows, circuits.LARGEST_SCORE)
        in_joint = self.table_ladder().error(len(self.graph.names))
        rounding = 2 * in_joint + in_sum + 3 * ROW_LADDER.error()  # of a log-weight, either way
        other_rows = circuits.match_error(self.sharpness, max(n_rows - 1, 0))
        leak = math.log1p(math.exp(2 * in_joint) * other_rows / LEAST_PROBABILITY)  # only down
        other_parents = circuits.match_error(self.sharpness, 2 * n_rows) / pseudo_count(self.prior)
        return min(1.0, circuits.mean_error(2 * rounding + leak) + other_parents + in_sum)

    def check_epsilon(self) -> None:
        self.notice_epsilon(self.step_bound(self.max_rows), "for one loop")
