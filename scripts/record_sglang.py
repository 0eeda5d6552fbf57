"""Records traces from the installed SGLang: python -m scripts.record_sglang [CASE_ID ...]

With case ids, it records one trace of each of those cases. Without any, it records SGLang's signatures and a trace for
each option. The reference alone then chooses the case: the first whose calls give something else under each other value
of the option.

The seeds are fixed. SGLang makes the calls, and the trace keeps what it gives, whether or not that agrees with the
reference. The calls steer around its known defects.
"""

import gzip
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import msgspec
import torch

from kvconform.adapters.sglang.backend import backend_of
from kvconform.adapters.sglang.installation import Installation
from kvconform.commands.check_release import keep_signatures
from kvconform.conformance.catalog import all_cases
from kvconform.conformance.upstream import DEFECTS, Steering
from kvconform.contract import Backend
from kvconform.contract.profiles import VALUES, options_of
from kvconform.engine.errors import BadInputError, UnsupportedError
from kvconform.engine.plan import plan
from kvconform.engine.runner import Run, run, with_results
from kvconform.engine.scenario import Case
from kvconform.engine.trace import encode_trace
from kvconform.fixtures import TRACES
from kvconform.reference.backend import REFERENCE
from kvconform.worker.facts import facts_of

SEEDS = range(100, 105)
MAX_CALLS, CALLS_AFTER = 250, 20


def main(case_ids: Sequence[str]) -> None:
    sglang = backend_of(installed := Installation(torch.device("cpu")))
    target = facts_of(sglang).target()
    if case_ids:
        _record_cases(case_ids, sglang, target)
    else:
        keep_signatures(installed)
        _record_options(sglang, target)


def _record_cases(case_ids: Sequence[str], sglang: Backend, target: Backend) -> None:
    cases = {case.id: case for case in all_cases()}
    if unknown := [each for each in case_ids if each not in cases]:
        sys.exit(f"there is no case {unknown[0]}")
    for case_id in case_ids:
        if not (runs := [*_reference_runs([cases[case_id]], sglang, target, SEEDS[0])]):
            sys.exit(f"{case_id}: this SGLang cannot make all of its calls, or they meet a known defect")
        ((about, made),) = runs
        _keep(made, about, "sglang", case_id.partition("/")[2].replace("/", "-"), sglang, target)


def _record_options(sglang: Backend, target: Backend) -> None:
    runs = []
    for seed in SEEDS:
        kinds = ("traffic", "scheduler", *["story"] * (seed == SEEDS[0]))
        cases = (case for kind in kinds for case in all_cases() if f"/{kind}/" in case.id and case.level != "deep")
        runs += [each for each in _reference_runs(cases, sglang, target, seed) if each[1].scenario.config.options()]
    for option, value in options_of(sglang.profile).items():
        for case, made in runs:
            if (length := _calls_that_tell(made, option, value, target)) is None:
                continue
            with suppress(UnsupportedError):
                shortened = replace(made, calls=made.calls[: length + CALLS_AFTER])
                _keep(shortened, f"{option}={value}, in {case}", "sglang-option", option, sglang, target)
                break
        else:
            print(f"{option}={value}: no case that this SGLang can run tells it from the other values")


def _keep(made: Run, about: str, prefix: str, name: str, sglang: Backend, target: Backend) -> None:
    """Makes the run's calls on SGLang, writes their trace, and says whether the reference agrees with it."""
    recorded = _recorded(made, sglang)
    text = encode_trace(recorded, f"sglang {sglang.sglang_release}", about, sglang.profile)
    folder = TRACES / made.scenario.component.name
    folder.mkdir(exist_ok=True)
    path = folder / f"{prefix}-{sglang.sglang_release.replace('.', '_')}-{name}.jsonl.gz"
    path.write_bytes(gzip.compress(text, mtime=0))
    agrees = run(replace(made.scenario, steps=recorded.calls), target, None).failure is None
    print(f"{about}: {len(recorded.calls)} calls{'' if agrees else '. THE REFERENCE DISAGREES'}")


def _reference_runs(cases: Iterable[Case], sglang: Backend, target: Backend, seed: int) -> Iterator[tuple[str, Run]]:
    for case in cases:
        component = case.id.partition("/")[0]
        known = [name for name, each in DEFECTS.items() if each.concerns(component) and each.device != "npu"]
        known = [name for name in known if DEFECTS[name].is_in(sglang.sglang_release)]
        with suppress(UnsupportedError, BadInputError):
            for scenario in plan(case, seed, target).scenarios[:1] if component in sglang.factories else ():
                if not scenario.unsupported(sglang):
                    made = run(Steering(tuple(known), frozenset(known)).applied_to(scenario), target, None)
                    unfit = (
                        call.meets or call.illegal or scenario.lacks(sglang, call.operation) for call in made.calls
                    )
                    if made.failure is None and not any(unfit):
                        scenario = replace(made.scenario, steering=None)
                        yield f"{case.id} (seed {seed})", replace(made, scenario=scenario, calls=made.calls[:MAX_CALLS])


def _calls_that_tell(made: Run, option: str, value: str, target: Backend) -> int | None:
    """Counts the calls after which the reference has shown a difference under each other value, if it ever has."""
    config, counts = made.scenario.config, []
    if option not in config.options() or getattr(config, option) != value:
        return None
    steps = _recorded(made, target).calls
    for other in (each for each in VALUES[option] if each != value):
        scenario = replace(made.scenario, config=msgspec.structs.replace(config, **{option: other}), steps=steps)
        played: list[int] = []
        with suppress(BadInputError, UnsupportedError):
            if run(scenario, REFERENCE, None, lambda _, count, played=played: played.append(count)).failure is None:
                return None
        counts.append(max(played, default=0))
    return max(counts)


def _recorded(made: Run, backend: Backend) -> Run:
    return with_results(replace(made, calls=[call.unchecked() for call in made.calls]), backend, every_state=True)


if __name__ == "__main__":
    main(sys.argv[1:])
