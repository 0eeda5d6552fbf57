"""The kernels of sgl_kernel_npu that SGLang's memory layer calls, as plain code for a simulated NPU.

Each refuses a call that the vendor's kernel refuses, or would get wrong without a word.
"""

from enum import Enum

import torch
from torch import Tensor

from kvconform.devices.ascend_operators import UnpromisedCallError
from kvconform.devices.simulated import vendor_kernel


class TransferDirection(Enum):
    H2D = 1
    D2H = 2


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise UnpromisedCallError(problem)


@vendor_kernel
def alloc_extend_indices(
    prefix_lens: Tensor,
    seq_lens: Tensor,
    last_loc: Tensor,
    free_pages: Tensor,
    page_size: int,
    out_indices: Tensor,
    max_num_extend_tokens: int,
    num_new_pages: int | None = None,
) -> None:
    """Each request fills its last page, and then takes pages from the front of `free_pages`."""
    vectors = prefix_lens, seq_lens, last_loc, free_pages, out_indices
    _require(all(each.dim() == 1 and each.is_contiguous() for each in vectors), "a tensor is no contiguous vector")
    pages, taken, slots = free_pages.tolist(), 0, []
    for start, end, slot in zip(prefix_lens.tolist(), seq_lens.tolist(), last_loc.tolist(), strict=True):
        for position in range(start, end):
            if position % page_size:
                slot += 1
            else:
                _require(taken < len(pages), "the kernel reads past the free pages")
                slot, taken = pages[taken] * page_size, taken + 1
            slots.append(slot)
    _require(len(slots) == len(out_indices) <= max_num_extend_tokens, "the lengths and the output disagree")
    _require(num_new_pages in (None, taken), f"the lengths need {taken} new pages, not {num_new_pages}")
    out_indices.copy_(torch.tensor(slots, dtype=out_indices.dtype))


class AllocExtendKernel:
    """The same work behind a Triton launch, `kernel[(batch_size,)](...)`, as SGLang 0.5.19 asks for it."""

    def __getitem__(self, grid: tuple[int]) -> object:
        def launch(
            pre_lens: Tensor,
            seq_lens: Tensor,
            last_loc: Tensor,
            free_pages: Tensor,
            out_indices: Tensor,
            bs_upper: int,
            page_size: int,
            max_num_extend_tokens: int,
        ) -> None:
            _require(grid == (len(pre_lens),) and len(pre_lens) <= bs_upper, "the grid is not one program a request")
            _require(bs_upper.bit_count() == page_size.bit_count() == 1, "a block size is no power of two")
            alloc_extend_indices(
                pre_lens, seq_lens, last_loc, free_pages, page_size, out_indices, max_num_extend_tokens
            )

        return launch


def transfer_kv(
    *,
    device_indices: Tensor,
    host_indices: Tensor,
    page_size: int,
    direction: TransferDirection,
    device_layer_id: int | None = None,
    host_layer_id: int | None = None,
    impl: str = "auto",
    device_k: Tensor,
    host_k: Tensor,
    device_v: Tensor,
    host_v: Tensor,
    **index_buffers: Tensor | int | None,
) -> None:
    """Copies whole pages of all layers, or of the one that the ids name. The indices may lie on either side.

    A device buffer is `[layers, pages, page_size, heads, dim]`, and a host buffer has its pages first.
    """
    _require(all(each is None for each in index_buffers.values()), "the stand-in copies no index keys")
    _require(len(device_indices) == len(host_indices), "the two sides have different numbers of slots")
    pages = _pages(device_indices, page_size), _pages(host_indices, page_size)
    for device, host in ((device_k, host_k), (device_v, host_v)):
        _require(device.dim() == host.dim() == 5, "a buffer does not have 5 dimensions")
        _require(device.shape[2:] == host.shape[2:] and device.shape[2] == page_size, "the pages differ in shape")
        _require(device.dtype == host.dtype, "the buffers differ in dtype")
        _require(device.device.type == "npu" and host.is_cpu, "a buffer is on the wrong side")
        if device_layer_id is None:
            _require(device.is_contiguous() and host.is_contiguous(), "a buffer is not contiguous")
            _require(len(device) == host.shape[1], "the buffers differ in their number of layers")
        else:
            device, host = device[device_layer_id, None], host[:, host_layer_id, None]
        _copy_pages(device, host, *pages, direction)


def _pages(slots: Tensor, page_size: int) -> list[int]:
    """The vendor's copy looks only at the first slot of each page."""
    numbers = slots.tolist()
    pages = [slot // page_size for slot in numbers[::page_size]]
    whole = [page * page_size + offset for page in pages for offset in range(page_size)]
    _require(numbers == whole, "the slots are not whole pages")
    return pages


@vendor_kernel
def _copy_pages(
    device: Tensor, host: Tensor, device_pages: list[int], host_pages: list[int], direction: TransferDirection
) -> None:
    for device_page, host_page in zip(device_pages, host_pages, strict=True):
        _require(0 <= device_page < device.shape[1] and 0 <= host_page < len(host), "a page is out of range")
        if direction is TransferDirection.H2D:
            device[:, device_page] = host[host_page]
        else:
            host[host_page] = device[:, device_page]
