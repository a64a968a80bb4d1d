"""A fast pass follows the weights, and a closed form is named and checked against them.

These tests break the code that writes the weights, so the model still believes in its proof.
"""

import contextlib
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import refbn
from refbn import InputError, InputNotice, nn
from refbn.emulation.construction import CONSTRUCTIONS
from refbn.errors import ClosedFormError
from refbn.nn.tree import dense, stored_numbers

NET = refbn.load_network("sprinkler")
ROWS = refbn.sample(NET, 40, rng=0)
SUBLAYERS = {
    "general": ["0.feed_forward", "1.attention"],
    "paper": ["0.feed_forward", "1.attention"],
    "any-graph": ["0.feed_forward", "1.attention"],
    "em": ["0.attention", "0.feed_forward", "1.attention", "1.feed_forward"],
    "structure": ["0.attention", "0.feed_forward", "1.attention", "1.feed_forward", "2.attention"],
}
MATRICES = {"attention": ["query", "key", "value", "out"], "feed_forward": ["up", "down"]}
EVERY_MATRIX = [
    (kind, f"blocks.{sublayer}.{matrix}.weight")
    for kind, sublayers in SUBLAYERS.items()
    for sublayer in sublayers
    for matrix in MATRICES[sublayer[2:]]
] + [(kind, f"{end}.weight") for kind in SUBLAYERS for end in ("read_in", "read_out")]


@pytest.fixture
def break_builder(monkeypatch):
    """break_builder(kind, change): from now on each array is written as change(name, array)."""

    def patch(kind, change):
        proof = CONSTRUCTIONS[kind].proof
        honest = proof.weights

        def broken(self):
            weights = honest(self)
            arrays = {name: change(name, a) for name, a in nn.named_arrays(weights).items()}
            return nn.with_arrays(weights, arrays)

        monkeypatch.setattr(proof, "weights", broken)

    return patch


def scaled(which, factor):
    return lambda name, array: array * factor if name.startswith(which) else array


def command(kind):
    own = ("--prior", 1, "--steps", 3) if kind == "em" else ()
    return "emulate", "sprinkler", "-n", 40, "--construction", kind, *own


@pytest.mark.parametrize("kind", CONSTRUCTIONS)
def test_every_matrix_that_does_something_is_broken_below(kind, run):
    arrays = nn.named_arrays(refbn.construct(NET.graph, kind=kind).weights)
    working = {n for n, a in arrays.items() if n.endswith("weight") and stored_numbers(a).any()}
    assert working == {name for own, name in EVERY_MATRIX if own == kind}
    assert run(*command(kind))[0] == 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("kind", "matrix"), EVERY_MATRIX)
def test_emulate_fails_without_any_one_matrix(kind, matrix, break_builder, run):
    break_builder(kind, scaled(matrix, 0))
    status, out, err = run(*command(kind))
    said = " ".join((out + err).split())
    assert status != 0
    assert any(words in said for words in ("NOT within", "not a distribution", "do not compute"))


@pytest.mark.parametrize("kind", CONSTRUCTIONS)
def test_a_builder_of_zeros_fails(kind, break_builder, run):
    break_builder(kind, scaled("", 0))
    assert run(*command(kind))[0] != 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("sublayer", SUBLAYERS["em"])
def test_the_looped_fast_pass_loses_whatever_slice_the_plain_one_loses(sublayer, break_builder):
    """Its two shortcuts trust the proof, so they must not hide a fault in what the proof wrote."""
    graph = refbn.load_graph("[A][B|A]")
    asked = [[0, 0], [0, 0], [0, -1], [-1, 1], [-1, 1], [1, 0]], [[1, -1]], "B"
    honest = refbn.construct(graph, kind="em", prior=0.5, max_rows=9)
    right, n_faults = honest.predict(*asked, steps=3), 0
    reading = [f"blocks.{sublayer}.{matrix}.weight" for matrix in MATRICES[sublayer[2:]][:-1]]
    for matrix, part in ((m, part) for m in reading for part in honest.slices.values()):
        cut = dense(nn.named_arrays(honest.weights)[matrix]).copy()
        if not cut[part].any():
            continue
        cut[part] = 0
        wrong = honest.with_weights({matrix: cut})
        if np.allclose(wrong.predict_plain(*asked, steps=3), right, 0, 1e-9):
            continue
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(type(honest.design.proof), "weights", lambda _, w=wrong.weights: w)
            believed = refbn.construct(graph, kind="em", prior=0.5, max_rows=9)
        assert believed.step_bound(6) < 1e-8
        with contextlib.suppress(InputError):  # a refusal hides nothing either
            assert not np.allclose(believed.predict(*asked, steps=3), right, 0, 1e-9)
        n_faults += 1
    assert n_faults >= 4


def unknown_graph():
    model = refbn.load_model("general")
    return replace(model, settings=replace(model.settings, edge_probability=0.5))


USES = {
    "predict": lambda: refbn.construct(NET.graph, kind="structure").predict(ROWS, ROWS, "cloudy"),
    "generate": lambda: refbn.generate(refbn.construct(NET.graph, kind="structure"), ROWS, 1),
    "explain": lambda: refbn.explain(refbn.construct(NET.graph, kind="structure"), ROWS),
    "discover": lambda: refbn.discover(refbn.to_columns(NET.graph, ROWS), scores="transformer"),
    "evaluate": lambda: refbn.evaluate(unknown_graph(), rows=[2], episodes=5),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("sublayer", SUBLAYERS["structure"])
def test_each_use_of_the_closed_form_sees_a_slight_fault(use, sublayer, break_builder):
    last = MATRICES[sublayer[2:]][-1]
    break_builder("structure", scaled(f"blocks.{sublayer}.{last}", 1 + 1e-6))
    with pytest.raises(ClosedFormError, match="on the first 32 rows their .* differ by"):
        USES[use]()


def test_the_check_sees_any_one_head_and_runs_the_weights_of_a_wide_model(break_builder):
    graph = refbn.Graph({f"X{i}": range(2) for i in range(13)})
    rows = np.random.default_rng(0).integers(2, size=(50, 13))
    model = refbn.construct(graph, kind="structure", max_rows=50)
    assert model.design.fast_pass(rows).checked_rows == 8  # it has 1,093 heads

    def without_one_head(name, array):
        if name == "blocks.0.attention.out.weight":
            array.data[700] = 0
        return array

    break_builder("structure", without_one_head)
    with pytest.raises(ClosedFormError, match="set scores"):
        refbn.construct(graph, kind="structure", max_rows=50).predict(rows, rows[:1], "X0")


def test_a_closed_form_is_named_wherever_its_result_appears(run):
    refbn.save_rows(NET.graph, ROWS, "rows.csv")
    refbn.save_model(unknown_graph(), "m.npz")
    structure = "sprinkler", "--construction", "structure"
    for asked in (
        ("emulate", *structure),
        ("explain", *structure, "--html", "page.html"),
        ("discover", "rows.csv", "--scores", "transformer"),
        ("evaluate", "m.npz", "-n", 2, "--episodes", 5),
    ):
        said, found = " ".join(run(*asked)[1].split()), json.loads(run(*asked, "--json")[1])
        found = found["results"][0] if "results" in found else found
        assert "closed form" in said
        assert "32 rows, and agreed" in said
        assert "The transformer is" not in said
        assert found.get("pass", found.get("construction_pass")) == "closed form"
        assert found["checked_rows"] == 32
    assert '"subject":"closed form"' in Path("page.html").read_text()
    assert (
        "closed form"
        in run("generate", "--data", "rows.csv", "-n", 1, "--scores", "transformer")[2]
    )
    assert "closed form" not in run("discover", "rows.csv")[1]
    assert "checked_rows" not in run("emulate", "--json")[1]


@pytest.mark.parametrize("kind", ["em", "structure"])
@pytest.mark.parametrize("factor", [1, 0.75, 0])
def test_an_edited_model_is_explained_with_no_bound(kind, factor):
    model, name = refbn.construct(NET.graph, kind=kind), "blocks.1.attention.out.weight"
    edited = model.with_weights({name: nn.named_arrays(model.weights)[name] * factor})
    rows, steps = ([*ROWS[:6], [0, -1, 0, 0]], {"steps": 2}) if kind == "em" else (ROWS[:6], {})
    report = refbn.explain(edited, rows, **steps)
    found, said = (
        json.loads(json.dumps(report.json(), allow_nan=False)),
        report.text() + report.html(),
    )
    assert (found["bound"], report.within_bound) == (None, True)
    assert "nothing is proven" in said
    assert "proven bound" not in " ".join(said.split())
    plain = edited.predict_plain(rows, found["query"]["values"], found["target"], **steps)
    assert found["transformer"] == pytest.approx(plain[0], abs=1e-9)


@pytest.mark.parametrize("kind", CONSTRUCTIONS)
def test_an_explanation_of_weights_that_overflow_is_refused(kind):
    model = refbn.construct(NET.graph, kind=kind)
    names = "read_in.weight", "read_out.weight"
    huge = model.with_weights(
        {name: nn.named_arrays(model.weights)[name] * 1e300 for name in names}
    )
    with pytest.raises(InputError, match="not finite"):
        refbn.explain(huge, ROWS[:3])


def test_the_structure_weights_fit_float32_and_those_of_em_do_not():
    def largest(model):
        return max(
            abs(stored_numbers(a)).max(initial=0) for a in nn.named_arrays(model.weights).values()
        )

    model = refbn.construct(NET.graph, kind="structure")
    assert 1e26 < largest(model) < 2e26
    assert 1e251 < largest(refbn.construct(NET.graph, kind="em")) < 1e252
    tokens = model.design.tokens(ROWS, ROWS[:1], "wet")
    in_float32 = replace(tokens, prompt=tokens.prompt.astype(np.float32))
    answer = in_float32.run(nn.as_dtype(model.weights, np.float32))
    assert answer.dtype == np.float32
    assert answer == pytest.approx(model.predict(ROWS, ROWS[:1], "wet")[0], abs=1e-3)


@pytest.mark.parametrize("kind", ["em", "structure"])
def test_an_epsilon_that_rounding_does_not_allow_is_said(kind):
    for epsilon in 1e-300, 1e-11:
        with pytest.warns(InputNotice, match=f"epsilon = {epsilon:g} only sets the sharpness"):
            refbn.construct(NET.graph, kind=kind, epsilon=epsilon)
    model = refbn.construct(NET.graph, kind=kind, epsilon=1e-6, max_rows=1000)  # with no notice
    assert min(model.step_bound(1000), model.bound("wet", 1000, 0)) <= 1e-6


def test_a_prior_that_em_raises_is_said(run):
    with pytest.warns(InputNotice, match="prior 1e-200 is raised to 1e-100"):
        refbn.construct(NET.graph, kind="em", prior=1e-200)
    refbn.construct(NET.graph, kind="em", prior=1e-100)
    said = " ".join(
        run("emulate", "sprinkler", "-n", 5, "--missing", "em", "--steps", 1)[1].split()
    )
    assert "both have a prior of 1e-100" in said


def test_evidence_that_a_model_does_not_use_is_said():
    asia = refbn.load_network("asia")
    model, rows = refbn.construct(asia.graph), refbn.sample(asia, 500, rng=0)
    given, without = {"smoke": "yes", "xray": "yes"}, model.predict(rows, {"smoke": "yes"}, "lung")
    as_array = [[-1, -1, 0, -1, -1, -1, 0, -1]]
    for query in given, [given], {name: [state] for name, state in given.items()}, as_array:
        for predict in model.predict, model.predict_plain:
            with pytest.warns(InputNotice, match="evidence on 'xray' is not used.*`query` gives"):
                assert predict(rows, query, "lung") == pytest.approx(without)
    with pytest.warns(InputNotice, match="evidence on 'xray' is not used"):
        refbn.trace(model, rows, as_array[0], "lung")
    model.predict(rows, rows, "lung")  # whole rows are examples, and get no notice
