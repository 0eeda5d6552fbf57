"""A backend that is slow to load is loaded once, however often it crashes."""

import os
import signal
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from kvconform.conformance.allocators import operations as op
from kvconform.conformance.allocators.components import TOKEN
from kvconform.contract import TokenConfig
from kvconform.engine.scenario import Call, Scenario
from kvconform.reference.allocators.token import TokenAllocator
from kvconform.reference.backend import REFERENCE
from kvconform.worker.choice import Choice
from kvconform.worker.worker import Worker

CRASH, HANG = 2, 3


class Moody(TokenAllocator):
    def alloc(self, need_size):
        if need_size == CRASH:
            os.kill(os.getpid(), signal.SIGSEGV)
        time.sleep(600 * (need_size == HANG))
        return super().alloc(need_size)


def forkable(device):
    with Path("loads").open("a") as loads:
        loads.write("x")
    return replace(REFERENCE.with_class("allocator.token", Moody), forkable=True)


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="the worker forks only where it can list its devices")
def test_a_crash_costs_no_load_and_a_hang_is_ended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(Worker(Choice("tests.test_standby:forkable", "cpu"), 120)) as worker:

        def failure_of(need_size):
            return worker.attempt(Scenario(TOKEN, TokenConfig(size=4), [Call(op.Alloc(need_size))]))[0].failure

        for _ in range(2):
            crash = failure_of(CRASH)
            assert (crash.rule.id, crash.difference.seen) == (
                "call.no-crash",
                "a crash: signal 11 (Segmentation fault)",
            )
            assert crash.difference.where.endswith("in alloc")
            assert failure_of(1) is None
        assert Path("loads").read_text() == "x"

        worker.seconds = 2
        hang = failure_of(HANG)
        assert hang.rule.id == "call.in-time"
        assert hang.difference.where.endswith("in alloc")
