import numpy as np
import pytest

from refbn import InputError, nn
from refbn.emulation.circuits import attention_head
from refbn.emulation.wiring import Layout, wire

X, Y = Layout("stream", flag=1, label=3), Layout("gates", on=3, off=2)


def test_wires_and_biases_that_meet_add():
    wires = (X.label, Y.on, [1, 2, 3]), (X.label[[0, 0]], Y.on[:2], 10), (X.flag, Y.off[1], -1)
    layer = wire(X, Y, *wires, bias=[(Y.off, 1), (Y.off[[0, 0]], 2)])
    assert layer.weight.toarray().tolist() == [
        [0, 0, 0, 0, -1],
        [11, 10, 0, 0, 0],
        [0, 2, 0, 0, 0],
        [0, 0, 3, 0, 0],
    ]
    assert layer.bias.tolist() == [0, 0, 0, 5, 1]
    assert wire(X, Y).bias is None


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ((X.flag, Y.on, 1), r"stream.flag \(width 1\) to gates.on \(width 3\)"),
        ((X.label, Y.off[0], 1), r"stream.label \(width 3\) to gates.off \(width 1\)"),
        ((X.label, Y.on, [1]), r"stream.label.*gates.on.*shape \(1,\)"),
        ((X.label, Y.on, np.ones((3, 3))), r"shape \(3, 3\)"),
        ((Y.on, X.label, 1), "gates.on.* to stream.label.*from stream to gates"),
        ((X.label, X.label, 1), "stream.label.* to stream.label.*from stream to gates"),
        ((Y.on, Y.on, 1), "gates.on.* to gates.on.*from stream to gates"),
    ],
)
def test_a_wrong_wire_names_both_ends(bad, message):
    with pytest.raises(InputError, match=message):
        wire(X, Y, bad)


def test_other_mistakes():
    with pytest.raises(InputError, match="a bias is on stream.flag"):
        wire(X, Y, bias=[(X.flag, 1)])
    for entries in [3], [-1], [True, False, True]:
        with pytest.raises(InputError, match=r"stream.label \(width 3\) has no entries"):
            X.label[entries]
    with pytest.raises(AttributeError, match="no slice 'labels', only 'flag', 'label'"):
        _ = X.labels
    with pytest.raises(InputError, match=r"stream.flag \(width 1\) to .*label \(width 3\)"):
        attention_head(X, [(1, X.flag, X.label)], average=X.label, into=X.label)


def test_a_head_by_hand():
    stream = Layout("stream", a=1, b=1, out=1)
    score = [(np.log(2), stream.a, stream.b), (np.log(3), stream.b, stream.b)]
    head = attention_head(stream, score, average=stream.b, into=stream.out)
    x = np.array([[1.0, 0, 0], [0, 1, 0]])
    y, _ = nn.self_attention(head, x, attend=lambda *qkv: nn.attention(*qkv, scale=1))
    assert y == pytest.approx(np.array([[0, 0, 2 / 3], [0, 0, 3 / 4]]))
