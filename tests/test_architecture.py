import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import refbn
from refbn.emulation.construction import CONSTRUCTIONS

ROOT = Path(refbn.__file__).parent
MODULES = sorted(path for path in ROOT.rglob("*.py") if path.parent != ROOT or path.stem[0] != "_")
# A part may import from those before it.
ORDER = [
    *("errors", "randomness", "progress", "markup"),
    *("bayes", "nn", "formats", "training", "pretrained"),
    *(
        "emulation",
        "discovery",
        "learning",
        "oracle",
        "studies",
        "applications",
        "report",
        "api",
        "cli",
    ),
]


def part(path):
    return path.relative_to(ROOT).parts[0].removesuffix(".py")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_point_one_way(path):
    own = part(path)
    allowed = set(ORDER[: ORDER.index(own) + 1]) - (
        {"bayes"} if own in ("nn", "training", "pretrained") else set()
    )
    if own not in ("report", "cli"):
        allowed -= {"studies", "applications"} - {own}
    outside = {"numpy", "scipy", *sys.stdlib_module_names}
    outside |= {"oracle": {"hypothesis", "torch", "jax"}, "report": {"matplotlib"}}.get(own, set())
    outside |= {"huggingface_hub", "safetensors", "tokenizers"} if own == "pretrained" else set()
    outside |= {"chardet"} if name(path) == "formats/source.py" else set()
    for package, *rest in imports(path):
        if package != "refbn":
            assert package in outside
        elif own != "cli":
            assert rest[0] in allowed


def test_only_the_command_line_prints_or_exits():
    for path in MODULES:
        calls = [
            node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)
        ]
        names = {ast.unparse(call.func) for call in calls}
        assert part(path) == "cli" or not names & {"print", "sys.exit", "SystemExit"}, path


def name(path):
    return path.relative_to(ROOT).as_posix()


def nodes(source, *kinds):
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, kinds)]


def files_where(rule):
    return {name(path) for path in MODULES if rule(path.read_text())}


def calls(*functions):
    """A rule: the source calls one of these, or hands it on to be called, under any prefix."""

    def rule(source):
        handed = [
            a
            for call in nodes(source, ast.Call)
            if ast.unparse(call.func) in ("partial", "map")
            for a in call.args[:1]
        ]
        used = [*(call.func for call in nodes(source, ast.Call)), *handed]
        return any(ast.unparse(each).removeprefix("nn.") in functions for each in used)

    return rule


MODEL_CLASSES = {"Construction", "TrainedModel", "Trained", "Blueprint"}
MODEL_CLASSES |= {blueprint.__name__ for blueprint in CONSTRUCTIONS.values()}


def asks_a_models_kind(source):
    def mentions(node, words):
        return bool(words & set(re.findall(r"[\w-]+", ast.unparse(node))))

    tests = [
        c
        for c in nodes(source, ast.Call)
        if ast.unparse(c.func) in ("isinstance", "issubclass", "require_type")
    ]
    compared = [
        *nodes(source, ast.Compare, ast.MatchValue, ast.MatchClass),
        *(s.slice for s in nodes(source, ast.Subscript)),
    ]
    texts = [c.value for node in compared for c in ast.walk(node) if isinstance(c, ast.Constant)]
    by_class = [node for node in compared if isinstance(node, ast.Compare | ast.MatchClass)]
    return (
        any(mentions(node, MODEL_CLASSES) for node in [*tests, *by_class])
        or any(text in CONSTRUCTIONS for text in texts)
        or any(ast.unparse(node).endswith("model.kind") for node in compared)
    )


def reaches_into_another_object(source):
    private = [a for a in nodes(source, ast.Attribute) if re.fullmatch(r"_[a-z]\w*", a.attr)]
    others = [each for each in private if each.attr != "_asdict"]  # public, in a named tuple
    return any(ast.unparse(each.value) not in ("self", "super()") for each in others)


@pytest.mark.parametrize(
    ("rule", "source"),
    [
        (asks_a_models_kind, "isinstance(m, refbn.TrainedModel | int)"),
        (asks_a_models_kind, "type(m.design) is Paper"),
        (asks_a_models_kind, "m.kind in ('paper', 'x')"),
        (asks_a_models_kind, "NOTES[e.model.kind]"),
        (asks_a_models_kind, "match m:\n case Construction(): pass"),
        (reaches_into_another_object, "model._usable(rows)"),
        (calls("block"), "for p in blocks: x = nn.block(p, x)"),
        (calls("block"), "partial(block, p)"),
    ],
)
def test_the_rules_below_can_fail(rule, source):
    assert rule(source)


def test_nothing_asks_a_model_for_its_kind():
    assert files_where(asks_a_models_kind) == set()
    assert files_where(reaches_into_another_object) == set()


def test_a_construction_is_one_file_and_one_line_in_a_table():
    files = {f"{blueprint.__module__}" for blueprint in CONSTRUCTIONS.values()}
    assert len(files) == len(CONSTRUCTIONS)
    importers = {
        name(path)
        for path in MODULES
        for parts in imports(path)
        if ".".join(parts[:-1]) in files or ".".join(parts) in files
    }
    assert importers == {"emulation/construction.py", "emulation/any_graph.py"}  # it extends one


def test_there_is_one_loop_over_blocks_and_one_plain_and_one_fast_pass():
    assert files_where(calls("block")) == {"nn/stack.py", "emulation/counting/fast/looping.py"}
    passes = {"emulation/transformer.py", "emulation/counting/fast/merging.py"}
    main_path = ("emulation", "learning", "report", "api", "cli")
    assert {
        file for file in files_where(calls("stack", "attention")) if file.startswith(main_path)
    } == passes
    tails = {file for file in files_where(calls("block_tail")) if file.startswith(main_path)}
    assert tails == {"emulation/counting/fast/merging.py", "emulation/counting/fast/tabulation.py"}


def test_there_is_one_recorder_one_training_loop_and_one_checkpoint():
    def appends_inside_attention(source):
        functions = [
            f
            for f in nodes(source, ast.FunctionDef)
            if [a.arg for a in f.args.args[:3]] == ["q", "k", "v"]
        ]
        return any(".append(" in ast.unparse(function) for function in functions)

    assert files_where(appends_inside_attention) - {"nn/linear_attention.py"} == {"nn/recorder.py"}
    assert {f for f in files_where(calls("adamw", "sgd")) if not f.startswith("oracle")} == {
        "training/loop.py"
    }
    archives = {"training/checkpoints.py", "learning/export.py"}  # an export is never read back
    assert files_where(calls("write_archive", "read_archive")) == archives


def test_no_function_is_known_by_its_address_or_its_globals():
    assert files_where(lambda source: calls("id")(source) or "__globals__" in source) == set()


def test_importing_refbn_is_light():
    code = "import sys, refbn, refbn.cli; print({'hypothesis', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
