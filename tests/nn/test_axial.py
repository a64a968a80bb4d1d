import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refbn import InputError, nn
from tests.nn.generators import batches, broadcastable, check_layer, normals, sizes


@given(st.data(), batches, st.lists(st.integers(1, 3), min_size=1, max_size=3))
def test_axial_attention_is_attention_with_a_mask(data, batch, grid):
    axis = data.draw(st.integers(0, len(grid) - 1))
    q, k, v = (data.draw(normals(*batch, math.prod(grid), width)) for width in (2, 2, 3))
    others = np.delete(np.indices(grid).reshape(len(grid), -1), axis, axis=0)
    mask = (others[:, :, None] == others[:, None, :]).all(axis=0)
    along = partial(nn.axial_attention, grid=grid, axis=axis)
    assert along(q, k, v)[0] == pytest.approx(nn.attention(q, k, v, mask=mask)[0])
    check_layer(along, q, k, v)


@given(st.data(), batches, sizes, sizes, sizes)
def test_relative_attention_by_loops(data, batch, t, s, f):
    q, k, v = (data.draw(normals(*batch, *shape)) for shape in [(t, 2 + f), (s, 2), (s, 3)])
    pairs = data.draw(normals(*data.draw(broadcastable(batch)), t, s, f))
    mask = data.draw(normals(t, s)) > -0.5
    mask[:, 0] = True
    attend = partial(nn.relative_attention, pairs=pairs, mask=mask)
    y, every = attend(q, k, v)[0], np.broadcast_to(pairs, (*batch, t, s, f))
    for *at, i in np.ndindex(*batch, t):
        own = q[*at, i]
        weights = [
            mask[i, j] * math.exp(own[:2] @ k[*at, j] / math.sqrt(2) + own[2:] @ every[*at, i, j])
            for j in range(s)
        ]
        assert y[*at, i] == pytest.approx(np.average(v[*at], axis=0, weights=weights))
    check_layer(attend, q, k, v)


def test_what_does_not_fit_is_refused():
    x = np.ones((6, 2))
    for grid, axis, message in ((2, 2), 0, "does not hold"), ((2, 3), 2, "axis"):
        with pytest.raises(InputError, match=message):
            nn.axial_attention(x, x, x, grid=grid, axis=axis)
    for q, pairs in (x, np.ones((6, 6, 1))), (np.ones((6, 3)), np.ones((2, 6, 6, 1))):
        with pytest.raises(InputError, match="pairs"):
            nn.relative_attention(q, x, x, pairs=pairs)
