"""Mutation testing: make one small change to the source at a time, and see whether a test fails.

    python -m tests.benchmarks.mutation [--share X --seed S] [FILE ...]

Each mutant is compiled in a forked process, so no file is changed. It faces those of TESTS that ran
its line. The survivors are listed. Docstrings, annotations and the text of errors are left alone.
"""

import argparse
import ast
import copy
import importlib.machinery
import json
import os
import random
import resource
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["REFBN_PROFILE"] = "no-shrinking"

# Loaded once, before any fork. refbn must not be: each mutant imports its own.
import hypothesis.strategies  # noqa: F401
import pytest
import scipy.stats  # noqa: F401

ROOT = Path(__file__).parents[2]
ATTENTION = "softmax masks attention multi_head grouped blocked attention_variants"
PARTS = {
    "bayes": sorted(ROOT.glob("refbn/bayes/*.py")),
    "emulation": sorted(ROOT.glob("refbn/emulation/**/*.py")),
    "attention": [ROOT / f"refbn/nn/{name}.py" for name in ATTENTION.split()],
}
TESTS = [
    *("tests/bayes", "tests/emulation", "tests/learning/test_model.py"),
    *(f"tests/nn/test_{name}.py" for name in ("attention", "attention_variants", "blocks")),
    *("tests/nn/test_basic_layers.py", "tests/test_api.py", "tests/test_notebooks.py"),
    *(f"tests/cli/test_{name}.py" for name in ("explain", "main_path", "missing_cells")),
    *(f"tests/learning/test_{name}.py" for name in ("mixture", "posterior", "episodes")),
    *("tests/discovery", "tests/released", "tests/formats/test_tables.py"),
    "tests/peers/test_pandas.py",
]
WORKERS, MEMORY, PATIENCE = 2, 4 * 2**30, 60  # PATIENCE: seconds for one test

OPERATORS = {
    ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mult, ast.Mod: ast.FloorDiv, ast.Pow: ast.Mult, ast.MatMult: ast.Mult,
    ast.BitAnd: ast.BitOr, ast.BitOr: ast.BitAnd, ast.And: ast.Or, ast.Or: ast.And,
    ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.Is: ast.IsNot, ast.IsNot: ast.Is,
    ast.In: ast.NotIn, ast.NotIn: ast.In,
}  # fmt: skip
PAIRS = "min max, any all, minimum maximum, argmin argmax, zeros ones, sum mean, exp log, tril triu"
OPPOSITES = {a: b for pair in PAIRS.split(", ") for a, b in (pair.split(), pair.split()[::-1])}


def changed(node, **fields):
    other = copy.copy(node)
    vars(other).update(fields)
    return other


def variants(node):
    """What one node may wrongly be."""
    match node:
        case ast.BinOp(op=op) | ast.AugAssign(op=op) | ast.BoolOp(op=op) if type(op) in OPERATORS:
            yield changed(node, op=OPERATORS[type(op)]())
        case ast.Compare(ops=ops):
            for i, op in enumerate(ops):
                yield changed(node, ops=[*ops[:i], OPERATORS[type(op)](), *ops[i + 1 :]])
        case ast.UnaryOp(operand=inner) | ast.Attribute(value=inner, attr="T" | "mT"):
            yield inner
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(value=int(value) | float(value)) if value + 1 != value:
            yield ast.Constant(value + 1)
        case ast.Name(id=name, ctx=ast.Load()) if name in OPPOSITES:
            yield changed(node, id=OPPOSITES[name])
        case ast.Attribute(attr=name) if name in OPPOSITES:
            yield changed(node, attr=OPPOSITES[name])
        case ast.Call(func=ast.Name(id="abs" | "reversed" | "sorted"), args=[inner]):
            yield inner
        case ast.Call(keywords=keywords):
            for i in range(len(keywords)):
                yield changed(node, keywords=keywords[:i] + keywords[i + 1 :])
        case ast.If(test=test) | ast.IfExp(test=test):
            yield changed(node, test=ast.UnaryOp(ast.Not(), test))
    match node:
        case ast.Raise() | ast.Expr(value=ast.Call()) | ast.AugAssign():
            yield ast.Pass()
        case ast.Assign(targets=[ast.Subscript() | ast.Attribute()]):
            yield ast.Pass()


def places(node, statement=None):
    """(the statement, the node, a function that puts another in its place) for all below a node."""
    is_alias = isinstance(node, ast.AnnAssign) and ast.unparse(node.annotation) == "TypeAlias"
    if is_alias or isinstance(node, ast.Raise | ast.JoinedStr):
        return
    for field, value in ast.iter_fields(node):
        if field in ("annotation", "returns", "decorator_list", "bases"):
            continue
        holder = value if isinstance(value, list) else vars(node)
        for key in range(len(value)) if isinstance(value, list) else [field]:
            if isinstance(child := holder[key], ast.AST):
                own = child if isinstance(child, ast.stmt) else statement
                yield own, child, lambda new, holder=holder, key=key: holder.__setitem__(key, new)
                yield from places(child, own)


def mutants(path):
    """(the lines of its statement, a description, the mutated source)"""
    tree = ast.parse(path.read_text())
    for statement, node, put in list(places(tree)):
        for variant in variants(node):
            put(variant)
            source = ast.unparse(tree)
            put(node)
            old, new = (ast.unparse(each).split("\n")[0][:90] for each in (node, variant))
            where = f"{path.relative_to(ROOT)}:{node.lineno}"
            yield (statement.lineno, statement.end_lineno), f"{where}: {old}  ->  {new}", source


def silenced_pytest(arguments, plugin):
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 1), os.dup2(null, 2)
    options = ["-x", "--tb=no", "--assert=plain", "-p", "no:cacheprovider", "-p", "no:xdist"]
    return pytest.main([*options, "-p", "no:hypothesispytest", *arguments], plugins=[plugin])


def coverage(paths):
    """(each test's seconds, the tests that ran each line of each path)"""
    seconds, ran, wanted = {}, defaultdict(lambda: defaultdict(list)), set(map(str, paths))

    class Recorder:
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_call(self, item):
            lines, start = set(), time.monotonic()

            def watch(frame, *_):
                if frame.f_code.co_filename in wanted:
                    lines.add((frame.f_code.co_filename, frame.f_lineno))
                    return watch
                return None

            sys.settrace(watch)
            try:
                return (yield)
            finally:
                sys.settrace(None)
                seconds[item.nodeid] = time.monotonic() - start
                for path, line in lines:
                    ran[path][line].append(item.nodeid)

    with tempfile.TemporaryFile("w+") as file:
        if not (child := os.fork()):
            status = silenced_pytest(TESTS, Recorder())
            json.dump([seconds, ran], file), file.flush()
            os._exit(status)
        assert os.waitpid(child, 0)[1] == 0, "the tests must pass before any mutation"
        file.seek(0)
        return json.load(file)


def face(path, source, tests):
    """In a forked process: exit with 0 if these tests pass on this source."""
    loader, original = (
        importlib.machinery.SourceFileLoader,
        importlib.machinery.SourceFileLoader.get_code,
    )
    loader.get_code = lambda self, name: (
        compile(source, self.path, "exec") if self.path == str(path) else original(self, name)
    )
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    signal.alarm(PATIENCE)

    class Chooser:
        def pytest_collection_modifyitems(self, items):
            by_name = {item.nodeid: item for item in items}
            items[:] = [by_name[test] for test in tests]

        def pytest_runtest_setup(self):
            signal.alarm(PATIENCE)

    os._exit(silenced_pytest(sorted({test.split("::")[0] for test in tests}), Chooser()))


def main():
    os.chdir(ROOT)
    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="*")
    parser.add_argument("--share", type=float, default=1, help="of the mutants, drawn at random")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chosen, rng = {Path(name).resolve() for name in arguments.files}, random.Random(arguments.seed)
    jobs = [(part, p) for part, paths in PARTS.items() for p in paths if p in chosen or not chosen]
    seconds, ran = coverage([path for _, path in jobs])
    outcomes, running = defaultdict(Counter), {}

    def collect():
        child, status = os.wait()
        part, description = running.pop(child)
        outcome = (
            "survived" if status == 0 else "timed out" if status == signal.SIGALRM else "killed"
        )
        outcomes[part][outcome] += 1
        if outcome != "killed":
            print(f"{outcome}  {description}", flush=True)

    for part, path in jobs:
        by_line = ran.get(str(path), {})
        for (first, last), description, source in mutants(path):
            if rng.random() >= arguments.share:
                continue
            tests = {test for line in range(first, last + 1) for test in by_line.get(str(line), ())}
            # A line that no test ran, such as a constant's, faces all that ran any of its file.
            tests = tests or {test for each in by_line.values() for test in each} or seconds
            if len(running) == WORKERS:
                collect()
            if not (child := os.fork()):
                face(path, source, sorted(tests, key=seconds.get))
            running[child] = part, description
    while running:
        collect()
    for part, counts in outcomes.items():
        dead = counts.total() - counts["survived"]
        print(
            f"{part}: {dead} of {counts.total()} died, {dead / counts.total():.1%}; {dict(counts)}"
        )


if __name__ == "__main__":
    main()
