"""Records traces from the installed SGLang into fixtures/traces: python -m scripts.record_sglang

SGLang takes the reference's place in seeded traffic, so every result and observation in a trace is SGLang's own.
A run that meets one of its defects is left out, and printed with its first difference from the reference.
"""

import gzip
from dataclasses import replace
from importlib import metadata

from kvconform.backends import load_backend
from kvconform.conformance.catalog import all_cases
from kvconform.contract import Backend
from kvconform.engine.runner import Run, run, with_results
from kvconform.engine.trace import write_trace
from kvconform.fixtures import TRACES
from kvconform.reference.backend import REFERENCE

TRAFFIC = {
    "allocator.token": ["page1", "page1-sorted"],
    "allocator.paged": ["page2", "page4", "page4-sorted", "page8"],
    "allocator.swa": ["page1", "page1-sorted", "page2", "page4", "page4-sorted"],
    "allocator.hisparse": ["page2", "page2-sorted", "page16"],
    "allocator.hisparse_dsv4": ["page4", "page8-sorted", "page16"],
    "pool.req_to_token": ["mixed", "int32-slots"],
}
SEEDS = range(100, 120)


def main() -> None:
    sglang, version = load_backend("sglang", "cpu"), metadata.version("sglang")
    cases = {case.id: case for case in all_cases()}
    for component, names in TRAFFIC.items():
        for number, name in enumerate(names):
            case = cases[f"{component}/traffic/{name}"]
            for seed in SEEDS:
                checked = run(case.scenario(seed), REFERENCE, sglang)
                if checked.failure is None:
                    path = TRACES / component / f"sglang-{version.replace('.', '_')}-{number:04}.jsonl.gz"
                    write_trace(path, _recorded(checked, sglang), f"sglang {version}", f"traffic/{name} (seed {seed})")
                    path.write_bytes(gzip.compress(path.read_bytes(), mtime=0))
                    break
                print(f"{case.id}, seed {seed}: {checked.calls[-1].operation.op}: {checked.failure.difference.where}")


def _recorded(checked: Run, sglang: Backend) -> Run:
    """`with_results` gives a run's last call its observations, so each call is once the last."""
    starts = (replace(checked, calls=checked.calls[: count + 1]) for count in range(len(checked.calls)))
    return replace(checked, calls=[with_results(start, sglang).calls[-1] for start in starts])


if __name__ == "__main__":
    main()
