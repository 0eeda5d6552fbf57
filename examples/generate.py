"""Generates text with a Hugging Face model whose KV lives only in a backend's allocator, pool and radix cache.

    python examples/generate.py --backend triton

The pool is so small that cached prefixes are evicted and a running request is retracted.
"""

import argparse
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from kvconform.backends import load_backend
from kvconform.contract import Backend, BackendUnavailableError, LifecycleConfig, MhaConfig, Req

STORY = "Once upon a time, in a small village at the foot of the mountains, there lived"
MANUAL = "To install the program on a new computer, first open a terminal and then"
PROMPTS = [f"{STORY} a baker", f"{STORY} an old dog", f"{MANUAL} type", f"{MANUAL} run", f"{STORY} a baker who"]
PAGE_SIZE = 4
MAX_RUNNING = 3


@dataclass
class Output:
    tokens: list[list[int]] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)
    """One tensor for each forward pass."""
    hit_tokens: int = 0
    evicted_tokens: int = 0
    retractions: int = 0


@dataclass
class Layer:
    layer_id: int


class Server:
    """First come, first served. When decoding runs out of room, the newest request gives way and starts again."""

    def __init__(self, model: Any, backend: Backend, pool_size: int) -> None:
        config, self.model, self.output = model.config, model, Output()
        self.pool = backend.create(
            MhaConfig(
                size=pool_size,
                page_size=PAGE_SIZE,
                dtype="float32",
                layer_num=config.num_hidden_layers,
                head_num=getattr(config, "num_key_value_heads", config.num_attention_heads),
                head_dim=getattr(config, "head_dim", config.hidden_size // config.num_attention_heads),
            )
        )
        stack = LifecycleConfig(
            size=pool_size, page_size=PAGE_SIZE, max_requests=MAX_RUNNING, max_context_len=pool_size
        )
        self.calls = backend.create(stack, kvcache=self.pool)
        self.tree = self.calls.tree_cache

    def generate(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> Output:
        if (longest := max(map(len, prompts)) + new_tokens) > self.pool.size - PAGE_SIZE:
            raise ValueError(f"a request of {longest} tokens and a spare page do not fit in {self.pool.size} slots")
        requests = [self.calls.new_request(array("q", prompt)) for prompt in prompts]
        waiting, running = deque(requests), list[Req]()
        while waiting or running:
            if waiting and len(running) < MAX_RUNNING and self._prefill(waiting[0]):
                running.append(waiting.popleft())
            elif self._evicting(self.calls.check_decode_mem, running, self.tree):
                slots = self.calls.alloc_for_decode(running, self.tree)
                self._forward(running, [req.kv.kv_committed_len - 1 for req in running], slots)
            else:
                self.calls.release_kv_cache(running[-1], self.tree, is_insert=False)
                waiting.appendleft(running.pop())
                self.output.retractions += 1
            for req in [req for req in running if len(req.output_ids) == new_tokens]:
                self.calls.release_kv_cache(req, self.tree)
                running.remove(req)
        self.output.tokens = [list(req.output_ids) for req in requests]
        return self.output

    def _prefill(self, req: Req) -> bool:
        """It wants room for the whole prompt and a spare page, so a retracted request waits for another to end."""
        length = len(req.origin_input_ids) + len(req.output_ids)
        if self.tree.token_to_kv_pool_allocator.available_size() + self.tree.evictable_size() < length + PAGE_SIZE:
            return False
        hit = len(self.calls.admit(req, self.tree))
        self._forward([req], [hit], self._evicting(self.calls.alloc_for_extend, [req], [length], self.tree))
        self.calls.maybe_cache_unfinished_req(req, self.tree)
        self.output.hit_tokens += hit
        return True

    def _evicting(self, call: Any, *arguments: Any) -> Any:
        before = self.tree.evictable_size()
        result = call(*arguments)
        self.output.evicted_tokens += before - self.tree.evictable_size()
        return result

    def _forward(self, batch: Sequence[Req], starts: Sequence[int], new_slots: Tensor) -> None:
        """One pass over the batch's new tokens, packed into one sequence. Each request gains a token."""
        device, table = new_slots.device, self.tree.req_to_token_pool.req_to_token
        rows = [table[req.kv.req_pool_idx, : req.kv.kv_committed_len].long() for req in batch]
        spans = [torch.arange(start, len(row), device=device) for start, row in zip(starts, rows, strict=True)]
        new = [[*req.origin_input_ids, *req.output_ids][start:] for req, start in zip(batch, starts, strict=True)]

        def attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Any:
            self.pool.set_kv_buffer(Layer(module.layer_idx), new_slots, *(x[0].transpose(0, 1) for x in (key, value)))
            buffers, outputs = self.pool.get_kv_buffer(module.layer_idx), []
            for queries, span, row in zip(query.split(list(map(len, spans)), dim=2), spans, rows, strict=True):
                keys, values = (x.reshape(-1, key.shape[1], key.shape[3])[row].transpose(0, 1)[None] for x in buffers)
                causal = span[:, None] >= torch.arange(len(row), device=device)
                outputs.append(
                    torch.nn.functional.scaled_dot_product_attention(
                        queries, keys, values, causal, scale=options.get("scaling"), enable_gqa=True
                    )
                )
            return torch.cat(outputs, dim=2).transpose(1, 2), None

        AttentionInterface.register("kvconform", attention)
        self.model.set_attn_implementation("kvconform")
        tokens = torch.tensor([[token for each in new for token in each]], device=device)
        last = torch.tensor(list(map(len, spans)), device=device).cumsum(0) - 1
        with torch.no_grad():
            logits = self.model(
                tokens, position_ids=torch.cat(spans)[None], use_cache=False, logits_to_keep=last
            ).logits
        self.output.logits.append(logits[0].cpu())
        for req, token in zip(batch, logits[0].argmax(-1).tolist(), strict=True):
            req.output_ids.append(token)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS, metavar="PROMPT")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder; full attention only")
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--device")
    parser.add_argument("--pool-size", type=int, default=64, help=f"slots, in pages of {PAGE_SIZE}")
    parser.add_argument("--new-tokens", type=int, default=16)
    options = parser.parse_args()
    try:
        if options.new_tokens < 1 or not all(options.prompts):
            raise ValueError("each request needs a prompt, and at least one new token")
        backend = load_backend(options.backend, options.device)
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(backend.device)
        server = Server(model, backend, options.pool_size)
        output = server.generate(tokenizer(options.prompts).input_ids, options.new_tokens)
    except (BackendUnavailableError, OSError, ValueError) as error:
        parser.error(str(error))
    for prompt, tokens in zip(options.prompts, output.tokens, strict=True):
        print(repr(prompt + tokenizer.decode(tokens)))
    print(
        f"{backend.name} ({backend.mode}): {output.hit_tokens} tokens from the cache, "
        f"{output.evicted_tokens} evicted, {output.retractions} retractions"
    )


if __name__ == "__main__":
    main()
