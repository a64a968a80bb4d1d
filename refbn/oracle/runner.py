"""The mechanism of every check: generate cases, judge them, then shrink and explain a failure."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, TypedDict

from refbn.errors import InputError, nearest, require_count
from refbn.oracle.adapters import Adapter, prepared
from refbn.oracle.choices import Picker, generate_choices, replay, with_current_names
from refbn.oracle.diagnosis import diagnose
from refbn.oracle.display import describe
from refbn.oracle.investigation import Build, investigate, varies
from refbn.oracle.judging import OtherLibrary, Subject, Verdict, judge
from refbn.oracle.kind import Case, Kind
from refbn.oracle.libraries import in_its_library
from refbn.oracle.loading import replay_code, unwrapped
from refbn.oracle.outcome import CheckFailed, Report, Tally
from refbn.progress import Progress, steps
from refbn.randomness import generator

Cases: TypeAlias = Iterator[tuple[Picker, Case]]

FOR_JAX: "Run" = {"cases": 120, "cases_per_shape": 10}  # it takes seconds to compile for a shape


class Run(TypedDict, total=False):
    """The keywords that every check takes."""

    cases: int
    cases_per_shape: int
    seed: int
    skip: Callable[[Case], bool] | None
    backward: Callable[..., Any] | None
    gradients: bool
    replay: Mapping[str, Any] | None
    progress: Progress | None


def run_check(kind: Kind, function: Any, run: Run, **settings: Any) -> Report:
    """`settings` are the check's own keywords, for the replay to repeat."""
    for name in run.keys() - Run.__annotations__.keys():
        hint = nearest(name, [*settings, *Run.__annotations__])
        raise InputError(f"check_{kind.name} has no setting {name!r}; {hint}")
    require_count("seed", run.get("seed", 0))
    for name in run.keys() & {"cases", "cases_per_shape"}:
        require_count(name, run.get(name), least=1)
    return in_its_library(function, partial(_run, kind, function, run, settings))


def _run(
    kind: Kind, function: Any, run: Run, settings: Mapping[str, Any], called: Any, tentative: bool
) -> Report:
    """Check `called`, which is the user's `function` or an adapter for it."""
    seed = run.get("seed", 0)
    skip = run.get("skip")
    recipe = run.get("replay")

    def build(picker: Picker) -> Case | None:
        case = kind.build(picker)
        return None if case is None or (skip and skip(case)) else case

    def cases(per_shape: int = 1) -> Cases:
        return (
            generate_cases(build, seed, per_shape) if recipe is None else _replayed(build, recipe)
        )

    subject = _subject(kind, called, tentative, run, next(cases())[1])
    tally = Tally()
    notes = []
    if isinstance(called, Adapter):
        notes.append(f"It ran in {called.library} on {called.device}.")
        run = FOR_JAX | run if called.library == "jax" else run
    if (per_shape := run.get("cases_per_shape", 1)) > 1:
        notes.append(f"Each shape served up to {per_shape} cases; see cases_per_shape.")
    counter = steps(range(run.get("cases", kind.cases)), run.get("progress"))
    for _, (picker, case) in zip(counter, cases(per_shape), strict=False):
        verdict = judge(kind, subject, case)
        subject = replace(subject, tentative=subject.tentative and verdict.declined)
        if verdict.failed:
            picker, verdict, others = investigate(kind, subject, build, picker, verdict, seed)
            repeated = {
                key: value for key, value in run.items() if key in ("backward", "gradients")
            }
            code = replay_code(
                kind.name, function, {**settings, **repeated, "replay": picker.recipe()}
            )
            found = failure(kind, verdict, others, code)
            if found.mistake is None and varies(kind, subject, verdict):
                found.mistake = "it answers the same call differently each time, as dropout would"
                found.advice = f"Likely mistake: {found.mistake}."
            raise found
        tally.add(verdict)
    if subject.tentative:
        raise OtherLibrary(fault=None)
    return tally.report(kind, *notes)


def failure(kind: Kind, verdict: Verdict, others: list[Verdict], code: str) -> CheckFailed:
    mistake, advice = diagnose(kind, verdict, others)
    fault = str(verdict.fault)
    call = describe(verdict)
    return CheckFailed(
        kind.name, kind.precision.name, fault, call, mistake, advice, code, verdict.case
    )


def generate_cases(build: Build, seed: int, per_shape: int = 1) -> Cases:
    ruled_out = 0
    for picker in generate_choices(generator(seed), per_shape=per_shape):
        if (case := build(picker)) is not None:
            ruled_out = 0
            yield picker, case
        elif (ruled_out := ruled_out + 1) == 1000:
            raise InputError("the settings or `skip` ruled out 1,000 cases in a row")


def _replayed(build: Build, recipe: Mapping[str, Any]) -> Cases:
    recipe = with_current_names(recipe)
    case = build(picker := replay(recipe))
    if case is None or any(picker.made.get(name) != value for name, value in recipe.items()):
        raise InputError("this replay does not fit the function's signature or the settings")
    yield picker, case


def _subject(kind: Kind, function: Any, tentative: bool, run: Run, case: Case) -> Subject:
    backward = unwrapped(run.get("backward"))
    gradients = run.get("gradients", True)
    if isinstance(function, Adapter):
        autograd = gradients and backward is None and case.d_out is not None
        function = prepared(function, kind.precision.name, autograd)
        if backward is not None:
            backward = replace(function, function=getattr(backward, "function", backward))
    return Subject(function, backward, gradients, tentative)
