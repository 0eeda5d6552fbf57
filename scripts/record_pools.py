"""Records traces of the pools from the installed SGLang, on a CPU: `python scripts/record_pools.py FOLDER`.

Every result and observation is SGLang's. The calls are those of seeded traffic, less the ones that need a GPU or
meet a known defect. docs/contract/pools.md lists what that leaves out.
"""

import gzip
import sys
from dataclasses import replace
from pathlib import Path
from random import Random
from unittest.mock import patch

import torch
from msgspec.structs import replace as changed

from kvconform.backends import load_backend
from kvconform.conformance.catalog import all_cases
from kvconform.conformance.pools.host import family as host
from kvconform.conformance.pools.packed import family as packed_traffic
from kvconform.conformance.pools.packed import moves as packed
from kvconform.conformance.pools.packed.components import BY_NAME
from kvconform.conformance.pools.swa import family as swa
from kvconform.engine.context import Context
from kvconform.engine.errors import UnsupportedError
from kvconform.engine.runner import run
from kvconform.engine.scenario import Call, Scenario
from kvconform.engine.trace import write_trace

SGLANG = load_backend("sglang", "cpu")
VERSION = sys.modules["sglang"].__version__
OLD = VERSION.startswith("0.")
TRANSFERS = ("backup_from_device_all_layer", "load_to_device_per_layer")
CASES = [
    *(f"pool.swa/traffic/{name}" for name in ("bfloat16-page4", "float8_e4m3fn-page1", "int32-slots")),
    *(f"pool.host_mha/traffic/{name}-bfloat16-page4" for name in ("layer_first", "page_first_direct", "page_head")),
    *(f"pool.host_mla/traffic/{name}-bfloat16-page4" for name in ("layer_first", "page_first_direct")),
    *(f"pool.host_{kind}/traffic/page_first-float8_e4m3fn-page1" for kind in ("mha", "mla")),
    *(
        f"pool.hybrid_req_to_token/traffic/{name}"
        for name in ("untracked", "tracked", "tracked-no-overlap", "lazy", "lazy-no-overlap")
    ),
]


def tamed(move):
    """The move in a form that SGLang gets right on a CPU, or None."""
    match move:
        case swa.Store():
            return changed(move, scale=None)  # A scale changes the inputs.
        case packed.StoreRows():
            return changed(move, exact=True, dtype="bfloat16")  # Triton's interpreter rounds fp8 wrongly.
        case packed.StoreKeys() if move.dtype is not None:
            return None
        case packed.Shift() if OLD:
            return None
        case packed.ReadIndex():
            return changed(move, apart=OLD)
    return move


class Recorder:
    """One step that plays all the moves, and keeps the observations after each call."""

    def __init__(self, moves):
        self.moves, self.calls = moves, []

    def play(self, session):
        self.session = session
        for move in self.moves:
            move.play(self)

    def __getattr__(self, name):
        return getattr(self.session, name)

    def call(self, operation, name=None):
        if operation.op in TRANSFERS or self._too_few_states(operation):
            return None
        result = self.session.call(operation, name)
        call = Call(operation, state=self.session.state, name=name)
        self.calls.append(replace(call, returns=result) if operation.returns else call)
        return result

    def _too_few_states(self, operation):
        """SGLang asserts where the contract refuses."""
        config, free = self.config, self.state.get("mamba_available_size")
        if free is None or operation.op != "alloc":
            return False
        places = 1 if config.enable_mamba_extra_buffer_lazy else 1 + config.enable_overlap_schedule
        return not 0 < len(operation.reqs) * (1 + places * config.enable_mamba_extra_buffer) <= free


def scenarios():
    cases = {case.id: case for case in all_cases()}
    for case_id in CASES:
        scenario = cases[case_id].scenario(0)
        if "host" in case_id:
            scenario = replace(scenario, steps=[host.Swap(1, 2), *scenario.steps])
        yield scenario
    for config in (*packed_traffic.CONFIGS["usual"], *packed_traffic.CONFIGS["other-rows"]):
        if getattr(config, "scale_floor", 1e-4) != 1e-4:
            config = changed(config, scale_floor=1e-4, size=8, page_size=2)
        moves = packed_traffic.draw_moves(
            Random(repr(config)), config, rounds=2 if hasattr(config, "start_layer") else 4
        )
        yield Scenario(BY_NAME[config.component], config, moves, fill=1)


def record(scenario, path):
    recorder = Recorder([move for move in map(tamed, scenario.steps) if move])
    with (
        patch.object(Context, "reuse_inputs", lambda self: self._inputs.clear()),  # A host pool keeps what it frees.
        patch.object(torch.cuda, "synchronize", lambda: None),  # A DSA backup calls it on any device.
    ):
        done = run(replace(scenario, steps=[recorder]), SGLANG, None)
    if done.failure:
        raise SystemExit(f"{path}: {done.failure}")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_trace(path, replace(done, calls=recorder.calls), f"sglang {VERSION}", "seeded traffic, on a CPU")
    path.write_bytes(gzip.compress(path.read_bytes(), mtime=0))


def main(folder):
    counts = {}
    for scenario in scenarios():
        name = scenario.component.name
        path = folder / name / f"{'' if OLD else f'v{VERSION[0]}-'}{counts.get(name, 0):04}.jsonl.gz"
        try:
            if reason := SGLANG.unsupported(scenario.config):
                raise UnsupportedError(reason)
            record(scenario, path)
        except UnsupportedError as error:
            print(f"{name}: {error}")
        else:
            counts[name] = counts.get(name, 0) + 1
    print(counts)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
