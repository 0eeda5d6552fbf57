"""How a request's row enters a tree, in terms of the tree's own calls."""

from abc import abstractmethod

from torch import Tensor

from kvconform.contract.caches import InsertParams, InsertResult, MatchPrefixParams, MatchResult, RadixKey
from kvconform.contract.caches.requests import Req
from kvconform.reference.caches.base import Cache
from kvconform.reference.caches.node import Node
from kvconform.reference.caches.rows import free_swa_out_of_window_slots, page_align_floor, row_of
from kvconform.reference.indices import as_tensor


class TreeCache(Cache):
    """The calls on requests that all trees share. They are written with a tree's own insert, match and locks."""

    @abstractmethod
    def match_prefix(self, params: MatchPrefixParams) -> MatchResult: ...

    @abstractmethod
    def insert(self, params: InsertParams) -> InsertResult: ...

    def checkpoint(self, req: Req, *, up_to: int) -> None:
        """Gives the row's whole pages up to that length to the tree, and moves the request's lock to where they end.

        Rules: lifecycle.share, lifecycle.locked-prefix.
        """
        if req.is_finished:
            self._share_finished(req, up_to)
        else:
            self._share_running(req, up_to, chunked=False)

    def cache_unfinished_req(self, req: Req, chunked: bool = False) -> None:
        """Shares the row up to the last extend's length, and makes it the prefix of the next extend.

        Rules: lifecycle.share, lifecycle.locked-prefix.
        """
        self._share_running(req, req.fill_len, chunked)
        req.prefix_indices = row_of(req.kv, self.req_to_token_pool)[: req.fill_len]

    def cache_finished_req(self, req: Req, is_insert: bool = True, *, kv_len_to_handle: int) -> None:
        """Inserts or frees the request's slots up to that length, and releases its lock. Rules: lifecycle.release."""
        if is_insert:
            self._share_finished(req, kv_len_to_handle)
        self.free_kv_row(req.kv, [(req.kv.cache_protected_len, kv_len_to_handle)])
        self._unlock_request(req)

    def _share_running(self, req: Req, length: int, chunked: bool) -> None:
        self._share_in_parts(req, length, is_running=True, chunked=chunked)

    def _share_finished(self, req: Req, length: int) -> None:
        self._share_in_parts(req, length, is_running=False, chunked=False)

    def _share_in_parts(self, req: Req, length: int, is_running: bool, chunked: bool) -> None:
        """Where a match had KV but no window, `branch_rule` may end the key there, so that the tree gets that window.

        Rules: lifecycle.share.
        """
        branch = req.branching_seqlen if self.config.branch_rule in ("cut", "cut_then_rest") else None
        if branch is None or branch <= req.kv.cache_protected_len or branch + self.config.is_eagle > length:
            self._share(req, length, is_running, chunked)
            return
        cut = branch + self.config.is_eagle
        self._share(req, cut, is_running, chunked)
        req.branching_seqlen = None
        if is_running:
            self._slide(req, req.fill_len)
        prompt_is_done = not is_running or length >= len(req.origin_input_ids)
        if self.config.branch_rule == "cut_then_rest" and cut < length and prompt_is_done:
            self._share(req, length, is_running, chunked)

    def _share(
        self, req: Req, length: int, is_running: bool, chunked: bool = False, state: Tensor | None = None
    ) -> InsertResult:
        """Inserts the request's first `length` tokens, and makes the tree's slots for them the request's prefix."""
        config, kv = self.config, req.kv
        if is_running:
            self._slide(req, length)
        params = InsertParams(
            key=_key_of(req, length),
            value=row_of(kv, self.req_to_token_pool),
            mamba_value=state,
            prev_prefix_len=kv.cache_protected_len,
            swa_evicted_seqlen=kv.swa_evicted_seqlen,
            chunked=chunked,
            priority=req.priority,
            inserted_len=kv.cache_inserted_len,
        )
        inserted = self.insert(params)
        node: Node = inserted.last_device_node
        kv.cache_inserted_len = max(kv.cache_inserted_len, node.end)
        if node.end >= kv.cache_protected_len:  # A resumed request whose reasoning is stripped has a longer match.
            self._move_lock(req, node)
        if config.prompt_rule == "split" and (config.has_checkpoints() or not is_running):
            self._split_after_prompt(req, node)
        if is_running and not config.has_checkpoints():
            self.match_prefix(MatchPrefixParams(params.key))
        return inserted

    def _move_lock(self, req: Req, node: Node) -> None:
        """The tree now owns the row up to this node, in its own slots where it had the prefix already."""
        shared = slice(req.kv.cache_protected_len, node.end)
        self.req_to_token_pool.write((req.kv.req_pool_idx, shared), self._slots_down_to(node)[shared])
        self._unlock_request(req)
        req.last_node, req.lock = node, self.inc_lock_ref(node)
        req.kv.cache_protected_len = node.end

    def _split_after_prompt(self, req: Req, node: Node) -> None:
        """In a plain tree, it inserts the prompt again with a higher priority and no hit. Rules: lifecycle.share."""
        length = page_align_floor(self._num_units(len(req.origin_input_ids)), self.page_size)
        if 0 < length < node.end and not (self.supports_swa() or self.supports_mamba()):
            key, slots = _key_of(req, len(req.origin_input_ids)), self._slots_down_to(node)
            self.insert(
                InsertParams(
                    key, slots, prev_prefix_len=length, chunked=True, priority=req.priority + 1, inserted_len=length
                )
            )

    def _slide(self, req: Req, length: int) -> None:
        """Frees the window slots that a key of the request's first `length` tokens does not need."""
        if self.sliding_window_size is not None:
            free_swa_out_of_window_slots(
                req,
                self._num_units(length) - 1,
                sliding_window_size=self.sliding_window_size,
                page_size=self.page_size,
                req_to_token_pool=self.req_to_token_pool,
                token_to_kv_pool_allocator=self.token_to_kv_pool_allocator,
                # The key is cut to whole pages, and a match needs a whole window before that cut.
                retain_floor=page_align_floor(self._num_units(length), self.page_size) - self.sliding_window_size,
                **self.config.slide_options(),
            )

    def _num_units(self, num_tokens: int) -> int:
        return max(num_tokens - self.config.is_eagle, 0)

    @staticmethod
    def _slots_down_to(node: Node) -> Tensor:
        """Gives the slots of the whole prefix that ends with this node."""
        return as_tensor(slot for each in reversed(node.path_to_root()) for slot in each.slots)


def _key_of(req: Req, length: int) -> RadixKey:
    return RadixKey([*req.origin_input_ids, *req.output_ids][:length], req.extra_key, cache_salt=req.cache_salt)
