"""pool.decode_req_to_token: the plain table with more rows, of which `size` counts only those for running requests."""

import torch

from kvconform.contract.pools.decode_table import DecodeReqToTokenConfig
from kvconform.optimized.kernels import Kernels
from kvconform.optimized.pools.req_to_token import ReqToTokenPool


class DecodeReqToTokenPool:
    """It binds the plain table's methods and tensors once, so that a call costs no more than it does there."""

    def __init__(self, config: DecodeReqToTokenConfig, kernels: Kernels, device: torch.device) -> None:
        self._table = table = ReqToTokenPool(config.plain(), kernels, device)
        self.size, self.pre_alloc_size = config.size, config.pre_alloc_size
        self.max_context_len, self.device = config.max_context_len, device
        self.req_to_token, self.req_generation = table.req_to_token, table.req_generation
        self.alloc, self.free, self.clear = table.alloc, table.free, table.clear
        self.available_size, self.write, self.get_last_loc = table.available_size, table.write, table.get_last_loc

    @property
    def free_slots(self) -> list[int]:
        return self._table.free_slots


CLASSES = {"pool.decode_req_to_token": DecodeReqToTokenPool}
