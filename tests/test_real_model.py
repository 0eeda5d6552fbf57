"""examples/generate.py with distilgpt2, which the first run downloads."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.generate import PROMPTS, Server
from kvconform.backends import load_backend, with_kernels
from kvconform.optimized.kernels import portable

MODEL, NEW_TOKENS, POOL_SIZE = "distilbert/distilgpt2", 16, 64


def test_a_model_on_this_memory_layer_says_what_transformers_says():
    model, prompts = (
        AutoModelForCausalLM.from_pretrained(MODEL),
        AutoTokenizer.from_pretrained(MODEL)(PROMPTS).input_ids,
    )
    plain = [
        model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=None)[
            0
        ].tolist()
        for prompt in prompts
    ]

    def logit_bits(output):
        return torch.cat(output.logits).view(torch.int32)

    def generate(backend):
        return Server(model, backend, POOL_SIZE).generate(prompts, NEW_TOKENS)

    due = generate(load_backend("reference"))
    assert [prompt + tokens for prompt, tokens in zip(prompts, due.tokens, strict=True)] == plain
    assert min(due.hit_tokens, due.evicted_tokens, due.retractions) > 0
    assert torch.equal(logit_bits(generate(load_backend("torch", "cpu"))), logit_bits(due))

    def store_drops_the_last_row(buffer, slots, rows, scale):
        portable.KERNELS.store(buffer, slots[: max(len(slots) - 1, 1)], rows[:, : max(len(slots) - 1, 1)], scale)

    faulty = with_kernels("faulty", torch.device("cpu"), store=store_drops_the_last_row)
    assert not torch.equal(logit_bits(generate(faulty)), logit_bits(due))
