"""What a release promises: its names, arguments and flags, and some of its results.

    python -m tests.released.record FOLDER

writes the record of the installed refbn into a new folder. Only public names are used, apart from
the parser, so the same code can hold a later checkout to it.
"""

import argparse
import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
import io
import itertools
import json
import sys
import warnings
import zlib
from pathlib import Path

import numpy as np
from scipy import sparse

import refbn
from refbn import nn, oracle
from refbn.cli import build_parser, main

PACKAGES = [
    f"refbn{part}" for part in ("", ".nn", ".training", ".oracle", ".oracle.strategies", ".studies")
] + [name for name in ("refbn.applications", "refbn.pretrained") if importlib.util.find_spec(name)]
GRAPH = refbn.Graph({"C": list("xyz"), "A": list("xyz"), "B": list("xyz")}, {"C": ["B", "A"]})
RUN = {"width": 8, "heads": 2, "blocks": 3, "norm": False, "batch": 4, "max_rows": 20, "steps": 40}
JSON_COMMANDS = (
    "emulate -n 20",
    "explain",
    "explain --model chain",
    "evaluate chain -n 2 --episodes 14",
    "check refbn.nn:softmax --kind softmax --cases 5",
    "emulate chain --model chain -n 20",
    "emulate sprinkler -n 20 --missing em --steps 2 --prior 1",
    "emulate sprinkler -n 20 --construction structure",
    "explain sprinkler --missing em --steps 2 --prior 1",
    "explain sprinkler -n 20 --construction structure",
)


def parameters(function):
    """[name, kind, default] for each, where a required one has no default."""
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [spelled(p.default)])]
        for p in inspect.signature(function).parameters.values()
    ]


def spelled(default):
    return default.__name__ if inspect.isfunction(default) else repr(default)


def signatures():
    """Every public name, and every method of a public class. None if it cannot be called."""
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in getattr(package, "__all__", ()):
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            found[path] = None
            with contextlib.suppress(TypeError, ValueError):
                found[path] = parameters(value)
            if inspect.isclass(value):
                for method, function in inspect.getmembers(value, inspect.isfunction):
                    if not method.startswith("_"):
                        found[f"{path}.{method}"] = parameters(function)
    return found


def flags():
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    found = {}
    for command, parser in commands.choices.items():
        places = iter(range(99))
        for action in parser._actions:
            for flag in action.option_strings or [f"argument {next(places)}"]:
                found[f"{command} {flag}"] = {
                    "nargs": action.nargs,
                    "default": repr(action.default),
                    "required": action.required,
                    "choices": list(action.choices or ()),
                }
    return found


def printed(command):
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()),
    ):
        assert main(command.split()) == 0
    return out.getvalue()


def keys(document, prefix=""):
    if isinstance(document, list):
        return {path for item in document for path in keys(item, prefix)}
    if not isinstance(document, dict):
        return {prefix}
    return {path for key, value in document.items() for path in keys(value, f"{prefix}/{key}")}


def json_keys():
    return {each: sorted(keys(json.loads(printed(f"{each} --json")))) for each in JSON_COMMANDS}


def rows_written():
    """A checksum of what each command writes."""
    commands = (
        "sample asia -n 200000 --seed 3",
        "sample chain -n 1000",
        "generate sprinkler --context 50 -n 500 --seed 1",
        "generate general --model general --context 20 -n 50",
        "generate sprinkler --context 30 -n 50 --missing em --steps 2 --prior 1",
        "generate sprinkler --context 50 -n 50 --given wet=yes",
    )
    return {command: zlib.crc32(printed(command).encode()) for command in commands}


def numbers():
    """Arrays by name, which later releases must give again up to rounding."""
    found = {}
    for kind in "general", "paper", "any-graph":
        model = refbn.construct(GRAPH, kind=kind)
        for name, array in nn.named_arrays(model.weights).items():
            found[f"{kind} {name}"] = array.toarray() if sparse.issparse(array) else array
        found[f"{kind} bound"] = model.bound("C", 100, [1, 7])
    for kind, settings in {"em": {"prior": 0.5}, "structure": {"ess": 2.0}}.items():
        found[f"{kind} answers"] = answers(refbn.construct(GRAPH, kind=kind, **settings))
    for name in "chain", "tree", "general":
        model = refbn.load_model(name)
        rows = refbn.sample(refbn.load_network(name, rng=0), 30, rng=0)
        rows[:9:2, 1] = -1
        for target, table in refbn.emulate(model, rows).tables.items():
            found[f"trained {name} {target}"] = table
    # The first release had the paper's prior alone, and no name for it.
    prior = {"table_prior": "paper"} if hasattr(model.settings, "table_prior") else {}
    found["trained anew"] = answers(refbn.train(GRAPH, **RUN, **prior))
    return found


def answers(model):
    return model.predict([[2, 1, 0], [2, 1, 0], [0, 0, 1]], [[0, 1, 0], [0, 0, 2]], "C")


def replayed(recipe):
    """The q that a stored replay stands for."""
    seen = []

    def attention(q, k, v):
        seen.append(q.tolist())
        return oracle.attention(q, k, v)[0]

    with contextlib.suppress(refbn.InputError):  # one case need not be conclusive
        oracle.check_attention(attention, dtype="float64", replay=recipe)
    return seen[-1]


def stop_run(path, at):
    def stop(done, _):
        if done == at:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt), warnings.catch_warnings(action="ignore"):
        refbn.train(GRAPH, checkpoint=path, progress=stop, **RUN)


def write_exports(folder):
    refbn.export_model(refbn.load_model(folder / "finished.npz"), folder / "export_trained.npz")
    refbn.export_model(refbn.construct(GRAPH, prior=0.5), folder / "export_constructed.npz")


def write_model_vectors(folder):
    """A GPT-2 of two tiny blocks with random weights, and its test vectors."""
    from safetensors.numpy import save_file

    from refbn import pretrained

    shapes = {"wte.weight": (11, 8), "wpe.weight": (9, 8), "ln_f.weight": (8,), "ln_f.bias": (8,)}
    layers = {"ln_1": (8,), "attn.c_attn": (8, 24), "attn.c_proj": (8, 8)}
    layers |= {"ln_2": (8,), "mlp.c_fc": (8, 12), "mlp.c_proj": (12, 8)}
    for block, (name, shape) in itertools.product(range(2), layers.items()):
        shapes |= {f"h.{block}.{name}.weight": shape, f"h.{block}.{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    sizes = {"n_embd": 8, "n_head": 2, "n_layer": 2, "n_inner": 12, "n_positions": 9}
    (model := folder / "tiny_gpt2").mkdir()
    save_file(arrays, model / "model.safetensors")
    (model / "config.json").write_text(json.dumps({"model_type": "gpt2", "vocab_size": 11} | sizes))
    lm = dataclasses.replace(pretrained.load(model), name="tiny_gpt2")  # with no path in it
    oracle.write_vectors(folder / "model_vectors", model=lm, lengths=[3, 7])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    recipe = {"scores": "level", "level": 200, "seed": 4}
    record = {
        "signatures": signatures(),
        "flags": flags(),
        "json_keys": json_keys(),
        "rows_written": rows_written(),
        "replay": {"recipe": recipe, "q": replayed(recipe)},
    }
    parts = (
        f'"{part}": {{\n'
        + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in items.items())
        for part, items in record.items()
    )
    (folder / "interface.json").write_text("{\n" + "\n},\n".join(parts) + "\n}\n}\n")
    np.savez_compressed(folder / "numbers.npz", **numbers())
    stop_run(folder / "unfinished.npz", at=15)
    refbn.train(GRAPH, checkpoint=folder / "finished.npz", **RUN)
    write_exports(folder)
    write_model_vectors(folder)
