"""A paged allocator for a device without Triton. It has one planted bug."""

import torch
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator


class ToyAllocator(PagedTokenToKVPoolAllocator):
    def alloc_extend(
        self, prefix_lens, prefix_lens_cpu, seq_lens, seq_lens_cpu, last_loc, extend_num_tokens, num_new_pages=None
    ):
        estimate = extend_num_tokens // self.page_size + len(last_loc) + 1
        return self._grow(prefix_lens_cpu.tolist(), seq_lens_cpu.tolist(), last_loc.tolist(), estimate)

    def alloc_decode(self, seq_lens, seq_lens_cpu, last_loc, *args, **kwargs):
        return self._grow((seq_lens_cpu - 1).tolist(), seq_lens_cpu.tolist(), last_loc.tolist(), len(last_loc))

    def _grow(self, starts, ends, last_slots, estimate):
        if estimate > len(self.free_pages):
            self.merge_and_sort_free()
        pages, slots, taken = self.free_pages.tolist(), [], 0
        for start, end, slot in zip(starts, ends, last_slots, strict=True):
            for position in range(start, end):
                if position % self.page_size:
                    slot += 1
                elif taken + 1 >= len(pages):  # The planted bug: the last free page is never handed out.
                    return None
                else:
                    slot, taken = pages[taken] * self.page_size, taken + 1
                slots.append(slot)
        self.free_pages = self.free_pages[taken:]
        return torch.tensor(slots, dtype=torch.int32, device=self.device)
