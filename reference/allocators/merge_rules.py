"""The values of `merge_rule`: how each release estimates the pages that a batch will need.

A paged allocator with `need_sort` merges its free lists when the estimate exceeds its ready pages.
"""

from kvconform.reference.allocators.rows import Growth, pages_for


class Tokens:
    """The estimates of SGLang 0.5.19 on a GPU."""

    def extend(self, batch: list[Growth], page_size: int) -> int:
        """Expects the new tokens' whole pages, one page for each request, and one more. Rules: allocator.merge."""
        return _new_tokens(batch) // page_size + len(batch) + 1

    def decode(self, batch: list[Growth], page_size: int) -> int:
        """Expects one page for each request. Rules: allocator.merge."""
        return len(batch)


class TokensPerRequest:
    """The estimates of SGLang 0.5.0rc1."""

    def extend(self, batch: list[Growth], page_size: int) -> int:
        """Expects the pages of all new tokens, once for each request. Rules: allocator.merge."""
        return len(batch) * pages_for(_new_tokens(batch), page_size)

    def decode(self, batch: list[Growth], page_size: int) -> int:
        """Expects one page for each request. Rules: allocator.merge."""
        return len(batch)


class Exact:
    """The estimates of SGLang on Ascend."""

    def extend(self, batch: list[Growth], page_size: int) -> int:
        """Counts the pages that the batch really needs. Rules: allocator.merge."""
        return sum(request.num_new_pages(page_size) for request in batch)

    decode = extend


MERGE_RULES: dict[str, Tokens | TokensPerRequest | Exact] = {
    "tokens": Tokens(),
    "tokens_per_request": TokensPerRequest(),
    "exact": Exact(),
}


def _new_tokens(batch: list[Growth]) -> int:
    return sum(request.seq_len - request.prefix_len for request in batch)
