"""The DeepSeek-V4 compressor: configs and interfaces, with SGLang's names and argument order.

The compressor turns every `compress_ratio` tokens of a request into one row. Tokens that a later call needs wait
in a state pool. A plan says which tokens finish a row and which are saved. docs/contract/compressor.md has its bytes.
No call changes or keeps an argument, other than the state pool and `out`.

A plan may also have `copy_(other)`, which overwrites its tensors in place with those of a plan of its ratio and size.
Without that method, the cases that refill a plan are unsupported.
"""

from typing import Literal, Protocol, get_args

import torch
from torch import Tensor

from kvconform.contract.configs import Config

C128SlotRule = Literal["request_row", "tables"]
"""Where a paged ratio-128 token finds its slot: in a ring of its request's row, or as ratio 4 does."""

WritePadRule = Literal["ring", "four_on_device"]
"""How many of a request's last tokens a speculative ring keeps: all it can roll back, or 4 in device mode only."""


class CompressorConfig(Config, frozen=True, kw_only=True):
    """The fields that the planners and the step share. Only the paged layout takes `swa_page_size` and `ring_size`."""

    compress_ratio: int
    layout: Literal["legacy", "paged"]
    swa_page_size: int | None = None
    ring_size: int | None = None
    c128_slot_rule: C128SlotRule | None = None
    debug: bool = False

    def __post_init__(self) -> None:
        self._one_of((4, 128), "compress_ratio")
        self._one_of(("legacy", "paged"), "layout")
        self._one_of((None, *get_args(C128SlotRule)), "c128_slot_rule")
        page, ring = self.swa_page_size, self.ring_size
        if self.layout == "legacy":
            if (page, ring) != (None, None):
                raise ValueError("the legacy layout takes neither swa_page_size nor ring_size")
        elif page is None or ring is None:
            raise ValueError("the paged layout needs swa_page_size and ring_size")
        elif ring < 1 or ring % self.compress_ratio:
            raise ValueError(f"ring_size {ring} is not a positive multiple of compress_ratio {self.compress_ratio}")
        elif not 0 < page < 2**31 or page % ring:
            raise ValueError(f"swa_page_size {page} is not a positive int32 multiple of ring_size {ring}")

    def options(self) -> tuple[str, ...]:
        return ("c128_slot_rule",) if (self.layout, self.compress_ratio) == ("paged", 128) else ()

    def _one_of(self, allowed: tuple[object, ...], name: str) -> None:
        if getattr(self, name) not in allowed:
            choices = ", ".join(str(value) for value in allowed if value is not None)
            raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")


class DecodePlanConfig(CompressorConfig, frozen=True, kw_only=True):
    """The config of the planner for decodes."""

    component = "compressor.decode_plan"


class PrefillPlanConfig(CompressorConfig, frozen=True, kw_only=True):
    """The config of the planner for prefills."""

    component = "compressor.prefill_plan"
    write_pad_rule: WritePadRule | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._one_of((None, *get_args(WritePadRule)), "write_pad_rule")

    def options(self) -> tuple[str, ...]:
        speculative = (self.ring_size or 0) > (8 if self.compress_ratio == 4 else 128)
        return super().options() + (("write_pad_rule",) if speculative else ())


class CompressStepConfig(PrefillPlanConfig, frozen=True, kw_only=True):
    """The config of the compress step. `size` counts the slots asked of the state pool, and `dtype` is the pool's."""

    component = "compressor.step"
    size: int
    head_dim: int = 512
    dtype: Literal["float32", "bfloat16"] = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "size", "head_dim")
        self._one_of(("float32", "bfloat16"), "dtype")


class CompressWindowsConfig(CompressStepConfig, frozen=True, kw_only=True):
    """The config of a step that also shows its windows. It is apart because a port's fused kernel may be unable to."""

    component = "compressor.windows"


class DecodePlan(Protocol):
    @property
    def compress_ratio(self) -> int: ...

    @property
    def plan_d(self) -> Tensor:
        """One entry for each request, as uint8 `[requests, 16]`."""


class PrefillPlan(Protocol):
    @property
    def compress_ratio(self) -> int: ...

    @property
    def plan_c(self) -> Tensor:
        """The entries of the tokens that finish a row, as uint8 `[entries, 16]`."""

    @property
    def plan_w(self) -> Tensor:
        """The entries of the tokens that are saved, as uint8 `[entries, 8]`."""


class DecodePlanner(Protocol):
    """A maker of decode plans, which it puts on the device of `req_pool_indices`. `seq_lens` includes the new token."""

    def generate(
        self,
        compress_ratio: int,
        req_pool_indices: Tensor,
        req_to_token: Tensor,
        full_to_state: Tensor,
        seq_lens: Tensor,
        swa_page_size: int,
        ring_size: int,
    ) -> DecodePlan: ...

    def generate_legacy(self, compress_ratio: int, req_pool_indices: Tensor, seq_lens: Tensor) -> DecodePlan: ...


class PrefillPlanner(Protocol):
    """A maker of prefill plans. `seq_lens` includes the new tokens.

    With `use_cuda_graph`, invalid entries fill both halves of a plan to `num_q_tokens`.
    """

    def generate(
        self,
        compress_ratio: int,
        req_pool_indices: Tensor,
        seq_lens: Tensor,
        extend_lens: Tensor,
        req_to_token: Tensor,
        full_to_state: Tensor,
        swa_page_size: int,
        ring_size: int,
        num_q_tokens: int,
        use_cuda_graph: bool = False,
        *,
        on_device: bool = False,
    ) -> PrefillPlan:
        """Plans a prefill in the paged layout.

        Lengths on the device choose device mode, which always pads and may give its entries in any order. Where the
        device is the CPU, `on_device` chooses it. No other backend is passed that keyword.
        """

    def generate_legacy(
        self,
        compress_ratio: int,
        req_pool_indices: Tensor,
        seq_lens: Tensor,
        extend_lens: Tensor,
        num_q_tokens: int,
        device: torch.device,
        use_cuda_graph: bool = False,
    ) -> PrefillPlan: ...


class Compressor(Protocol):
    """A state pool, the step, and the planners whose plans it takes."""

    CompressorDecodePlan: DecodePlanner
    CompressorPrefillPlan: PrefillPlanner
    kv_score_buffer: Tensor
    """The state pool, `[pages, compress_ratio, row]`. Its last row, slot -1, has values 0 and scores minus infinity."""

    def compress_forward(
        self,
        kv_score_buffer: Tensor,
        kv_score_input: Tensor,
        ape: Tensor,
        plan: DecodePlan | PrefillPlan,
        *,
        head_dim: int,
        compress_ratio: int,
        out: Tensor | None = None,
    ) -> Tensor:
        """Saves tokens in the pool, and gives one row per entry. A row that no token finishes is undefined."""


class WindowCompressor(Compressor, Protocol):
    def gather_windows(
        self, kv_score_buffer: Tensor, kv_score_input: Tensor, plan: DecodePlan | PrefillPlan, *, head_dim: int
    ) -> Tensor:
        """Gives each entry's window from the pool as it is, as `[entries, window, 2, head_dim]` with values first."""
