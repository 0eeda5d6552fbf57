"""SGLang's streaming sessions: its controller, its sessions and the slots in its cache.

The adapter stands in for the scheduler, which routes requests to them and says why a request has ended.
"""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import count
from typing import Any
from unittest import mock

from kvconform.adapters.sglang import lifecycle
from kvconform.adapters.sglang.installation import Installation
from kvconform.adapters.sglang.lifecycle.requests import Request
from kvconform.adapters.sglang.part import Part, Wrapper, real
from kvconform.contract.lifecycle import LifecycleConfig
from kvconform.contract.lifecycle.session import SessionConfig
from kvconform.engine.errors import UnsupportedError

_SLOTS = "session.streaming_session"
_CONTROLLER = "session.session_controller:SessionController"
_OBSERVER = "managers.scheduler_components.pool_stats_observer:SchedulerPoolStatsObserver"
_INPUTS = "managers.io_struct"
_NO_LIMIT = 1 << 30


class _Turn(Request):
    """A session swaps its turn's `kv` record for another, so each access looks it up."""

    @property
    def kv(self) -> Any:
        return Request(self.wrapped, None).kv


class _Parked(Wrapper):
    """A cache whose only records are the parked ones. From 0.5.22 on, SGLang also counts those that a turn runs on."""

    def __init__(self, cache: Any, records: dict[str, Any]) -> None:
        super().__init__(cache)
        self.session_records = lambda: records


@contextmanager
def _quiet(sglang: Installation) -> Iterator[None]:
    """SGLang logs each refusal, and first asks for its rank, which only a server has. Here refusals are expected."""
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        if sglang.has("runtime_context:ParallelContext.override"):
            stack.enter_context(sglang.find("runtime_context:get_parallel")().override(tp_rank=0))
        yield


class SessionLifecycle(lifecycle.Lifecycle):
    def __init__(
        self, sglang: Installation, module: Any, config: SessionConfig, create: Callable[..., Any], kvcache: Any = None
    ) -> None:
        if config.resume_at_page_edge and not hasattr(module, "is_npu"):
            raise UnsupportedError("this SGLang's sessions have no branch that resumes at a page edge")
        super().__init__(sglang, sglang.find("mem_cache.common"), config, create, kvcache)
        self._module, self._at_page_edge = module, config.resume_at_page_edge
        cache = real(self.tree_cache)
        if hasattr(cache, "supports_streaming_session") and not cache.supports_streaming_session():
            cache = self.tree_cache.wrapped = self._slots = module.StreamingSession(cache)
        elif isinstance(getattr(cache, "session", None), module.StreamingSession):
            self._slots = cache.session
        else:
            raise UnsupportedError(f"this SGLang's {type(cache).__name__} keeps no streaming sessions")
        self._controller = sglang.find(_CONTROLLER)(cache)
        self._turns: dict[Any, str] = {}
        """The session of each turn in flight."""
        self._has_run: set[Any] = set()
        self._clock = count(2, 2)
        """It gives request ids, and times that are far enough apart for the controller to reap at each."""

    def open_session(self, session_id: str) -> Any:
        request = self._input(
            "OpenSessionReqInput", capacity_of_str_len=_NO_LIMIT, session_id=session_id, streaming=True
        )
        with _quiet(self._sglang):
            return self._controller.open(request).success

    def close_session(self, session_id: str) -> None:
        with _quiet(self._sglang):
            self._controller.close(self._input("CloseSessionReqInput", session_id=session_id))

    def reap_sessions(self) -> None:
        self._controller.maybe_reap(next(self._clock))

    def session_ids(self) -> list[str]:
        return list(self._controller.sessions)

    def new_turn(self, session_id: str, input_ids: Any, **fields: Any) -> Request | None:
        session = self._controller.get(session_id)
        if session is None or session.close_on_finish:
            return None
        request = self._input(
            "TokenizedGenerateReqInput",
            rid=str(next(self._clock)),
            input_ids=input_ids,
            sampling_params=self._sglang.find("sampling.sampling_params:SamplingParams")(max_new_tokens=_NO_LIMIT),
            session_params=self._input("SessionParams", id=session_id),
            **fields,
        )
        with _quiet(self._sglang):
            req = session.create_req(request, None, _NO_LIMIT)
        if req.to_finish is not None:  # A server queues a refused turn too, and matches it like any other.
            req.init_next_round_input(real(self.tree_cache))
            return None
        self._turns[req] = session_id
        return _Turn(req, self.tree_cache)

    def admit(self, request: Request, tree_cache: Any) -> Any:
        """SGLang asks for the device to choose where a turn resumes. Both branches run on any device."""
        has_branch = hasattr(self._module, "is_npu")
        with (
            mock.patch.object(self._module, "is_npu", return_value=self._at_page_edge) if has_branch else nullcontext()
        ):
            slots = super().admit(request, tree_cache)
        self._has_run.add(real(request))
        return slots

    def finish_turn(self, req: Request, tree_cache: Any, finished_len: int | None = None) -> None:
        req.finished_len = finished_len
        self.release_kv_cache(req, tree_cache)
        del self._turns[real(req)]

    def retract_turn(self, req: Request, tree_cache: Any) -> None:
        self.release_kv_cache(req, tree_cache, is_insert=False)
        req.reset_for_retract()

    def abort_turn(self, request: Request, tree_cache: Any) -> None:
        req, cache = real(request), real(tree_cache)
        session_id, has_row = self._turns.pop(req), request.kv.req_pool_idx is not None
        if has_row or req.last_node is not None:
            req.finished_reason = self._sglang.find("managers.schedule_batch:FINISH_ABORT")()
            self.release_kv_cache(request, tree_cache, is_insert=False)
        elif req in self._has_run:
            cache.release_session(session_id)
        else:  # This is how a server turns away a prompt that is too long.
            with _quiet(self._sglang):
                req.set_finish_with_abort("the turn is aborted")
            req.init_next_round_input(cache)
        if not has_row and req.session is not None:  # The cache has not seen the turn end.
            req.session.abort_req()

    def session_records(self) -> dict[str, Any]:
        return {name: _Turn(slot, None).kv for name, slot in self._parked().items()}

    def session_held_tokens(self) -> Any:
        return self._held("session_held_tokens")

    def session_held_swa_tokens(self) -> Any:
        if hasattr(self._sglang.find(_OBSERVER), "session_held_window_tokens"):
            ((window, _),) = self.tree_cache.window_lengths()
            return self._held("session_held_window_tokens", window)
        return self._held("session_held_swa_tokens")

    def session_held_req_count(self) -> Any:
        return self._held("session_held_req_count")

    def session_held_mamba_slots(self) -> Any:
        return self._held("session_held_mamba_slots")

    def _held(self, name: str, *arguments: Any) -> Any:
        """Up to 0.5.21 the cache counts, and is told which rows are in a batch. Later the scheduler's observer does."""
        cache = real(self.tree_cache)
        if hasattr(cache, name):
            return getattr(cache, name)(self._rows_in_use())
        records = {key: kv for key, kv in cache.session_records().items() if key in self._parked()}
        observer = object.__new__(self._sglang.find(_OBSERVER))
        object.__setattr__(observer, "tree_cache", _Parked(cache, records))
        return getattr(observer, name)(*arguments)

    def _rows_in_use(self) -> set[int]:
        return {req.kv.req_pool_idx for req in self._turns} - {None}

    def _parked(self) -> dict[str, Any]:
        without_row = {None, *self._rows_in_use()}
        return {name: slot for name, slot in self._slots.slots.items() if slot.kv.req_pool_idx not in without_row}

    def _input(self, name: str, **fields: Any) -> Any:
        """Builds one of the scheduler's inputs, with None for every other field that has no default."""
        cls = self._sglang.find(f"{_INPUTS}:{name}")
        return cls(**dict.fromkeys(_required_fields(cls)) | fields)


@functools.cache
def _required_fields(cls: Any) -> list[str]:
    return [name for name, each in inspect.signature(cls).parameters.items() if each.default is each.empty]


def _obstacle(sglang: Installation) -> str | None:
    if reason := lifecycle.PARTS[LifecycleConfig.component].obstacle(sglang):
        return reason
    needed = [f"{_SLOTS}:StreamingSession", f"{_CONTROLLER}.maybe_reap", _OBSERVER, f"{_INPUTS}:SessionParams"]
    return next((f"there is no {name}" for name in needed if not sglang.has(name)), None)


PARTS = {SessionConfig.component: Part(_SLOTS, SessionLifecycle, obstacle=_obstacle)}
