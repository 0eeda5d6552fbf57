"""Records a trace for each option from the installed SGLang, and its signatures: python -m scripts.record_sglang

The seeds are fixed, and the reference alone chooses the case: the first whose calls give something else under each
other value of the option. SGLang then makes those calls, and the trace keeps what it gives, whether or not that agrees
with the reference. The calls steer around its known defects.
"""

import gzip
from collections.abc import Iterator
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
from kvconform.engine.trace import encode_trace
from kvconform.fixtures import TRACES
from kvconform.reference.backend import REFERENCE
from kvconform.worker.facts import facts_of

SEEDS = range(100, 105)
MAX_CALLS, CALLS_AFTER = 250, 20


def main() -> None:
    keep_signatures(installed := Installation(torch.device("cpu")))
    sglang = backend_of(installed)
    target = facts_of(sglang).target()
    runs = [each for seed in SEEDS for each in _reference_runs(sglang, target, seed)]
    for option, value in options_of(sglang.profile).items():
        for case, made in runs:
            if (length := _calls_that_tell(made, option, value, target)) is None:
                continue
            with suppress(UnsupportedError):
                recorded = _recorded(replace(made, calls=made.calls[: length + CALLS_AFTER]), sglang)
                about = f"{option}={value}, in {case}"
                text = encode_trace(recorded, f"sglang {sglang.sglang_release}", about, sglang.profile)
                name = f"sglang-option-{sglang.sglang_release.replace('.', '_')}-{option}.jsonl.gz"
                (TRACES / made.scenario.component.name / name).write_bytes(gzip.compress(text, mtime=0))
                agrees = run(replace(made.scenario, steps=recorded.calls), target, None).failure is None
                print(f"{about}: {len(recorded.calls)} calls{'' if agrees else '. THE REFERENCE DISAGREES'}")
                break
        else:
            print(f"{option}={value}: no case that this SGLang can run tells it from the other values")


def _reference_runs(sglang: Backend, target: Backend, seed: int) -> Iterator[tuple[str, Run]]:
    kinds = ("traffic", "scheduler", *["story"] * (seed == SEEDS[0]))
    for case in (case for kind in kinds for case in all_cases() if f"/{kind}/" in case.id and case.level != "deep"):
        component = case.id.partition("/")[0]
        known = [name for name, each in DEFECTS.items() if each.concerns(component) and each.device != "npu"]
        known = [name for name in known if DEFECTS[name].is_in(sglang.sglang_release)]
        with suppress(UnsupportedError, BadInputError):
            for scenario in plan(case, seed, target).scenarios[:1] if component in sglang.factories else ():
                if scenario.config.options() and not scenario.unsupported(sglang):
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
    main()
