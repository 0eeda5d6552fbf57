"""Runs an SGLang engine with a tiny model on a CPU, and counts the tokens that equal those of plain transformers.

Usage: python -m tests.live.engine '{"page_size": 4}'. The object has server arguments, and may have these keys:
  model    "llama" (the default), "window" or "mla"
  traffic  "story" (the default), "storm", "many" or "wide"
  bugs     names from bugs.py, each with the id of the request that it hits
  record   a path for `kvconform.record` on the allocator
  fork     true to fork the engine's processes, which starts them sooner than SGLang's spawn
"""

import asyncio
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from tests.live import on_a_cpu

SETUP = json.loads(os.environ.setdefault("LIVE_TEST_SETUP", sys.argv[1] if len(sys.argv) > 1 else "{}"))
OURS = {key: SETUP.pop(key, None) for key in ("model", "traffic", "bugs", "record", "fork")}
SERVER = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "host": "127.0.0.1",
    "skip_tokenizer_init": True,
    "random_seed": 1,
    "schedule_conservativeness": 0.1,
    "max_total_tokens": 256,
    "max_running_requests": 8,
    "chunked_prefill_size": 64,
}
DRAW = random.Random(0)


def tiny_model():
    """The weights are large, so that one wrong KV row changes the tokens."""
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"max_position_embeddings": 512, "initializer_range": 0.2, "eos_token_id": None, "num_attention_heads": 2}
    if OURS["model"] == "window":
        no_caps = {"attn_logit_softcapping": None, "final_logit_softcapping": None}
        more = {"sliding_window": 16, "query_pre_attn_scalar": 64, "hidden_act": "gelu_pytorch_tanh", **no_caps}
        more |= {"is_hybrid_swa": True, "hybrid_layer_pattern": [1, 0]}
        return hf.Gemma2ForCausalLM(hf.Gemma2Config(num_key_value_heads=1, head_dim=64, **sizes, **more)).eval()
    if OURS["model"] == "mla":
        ranks = {
            "kv_lora_rank": 64,
            "q_lora_rank": None,
            "qk_rope_head_dim": 32,
            "qk_nope_head_dim": 32,
            "v_head_dim": 32,
        }
        ranks["rope_parameters"] = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "mscale": 1.0}
        ranks["rope_parameters"] |= {"mscale_all_dim": 1.0, "original_max_position_embeddings": 256}
        config = hf.DeepseekV3Config(num_key_value_heads=2, first_k_dense_replace=2, moe_layer_freq=1, **sizes, **ranks)
        return hf.DeepseekV3ForCausalLM(config).eval()
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=1, head_dim=64, **sizes)).eval()


def tokens(count):
    return [DRAW.randrange(3, 512) for _ in range(count)]


class Client:
    def __init__(self, engine, model):
        self.engine, self.model = engine, model
        self.counts = dict.fromkeys(["tokens", "wrong", "hits", "retractions", "aborts", "verify_steps"], 0)

    async def ask(self, name, prompts, count, abort_after=None, checked=True, **sampling):
        ids = [f"{name}-{at}" for at in range(len(prompts))]
        sampling |= {"max_new_tokens": count, "temperature": 0}
        answers = asyncio.ensure_future(
            self.engine.async_generate(input_ids=prompts, sampling_params=sampling, rid=ids)
        )
        if abort_after is not None:
            await asyncio.sleep(abort_after)
            self.engine.tokenizer_manager.abort_request(ids[-1])
        for prompt, answer in zip(prompts, await answers, strict=True):
            output, facts = answer.get("output_ids") or [], answer["meta_info"]
            if output and checked:
                with torch.no_grad():
                    due = self.model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].argmax(-1)
                self.counts["tokens"] += len(output)
                self.counts["wrong"] += int((due != torch.tensor(output)).sum())
            self.counts["hits"] += facts.get("cached_tokens", 0)
            self.counts["retractions"] += facts.get("num_retractions", 0)
            self.counts["verify_steps"] += facts.get("spec_verify_ct", 0)
            self.counts["aborts"] += facts["finish_reason"]["type"] == "abort"

    async def story(self):
        first, twin = tokens(35), tokens(22)
        await self.ask("first", [first], 1)
        await self.ask("hit", [[*first, *tokens(5)]], 20)
        await self.ask("chunked", [tokens(170)], 2)
        await self.ask("twins", [twin + tokens(1), twin + tokens(3)], 24)
        await self.ask("crowd", [tokens(21) for _ in range(5)], 60)
        await self.ask("aborted", [tokens(30)], 200, abort_after=0.2)
        await self.ask("again", [first], 24)
        await self.ask("repeat", [first], 24)
        await self.engine.tokenizer_manager.flush_cache()
        await self.ask("flushed", [first], 4)

    async def storm(self):
        """Requests with shared prefixes arrive at any time, and a third are aborted wherever they then are."""
        stems = [tokens(DRAW.randrange(4, 100)) for _ in range(4)]

        async def one(name):
            await asyncio.sleep(DRAW.random() * 2)
            prompt, abort = DRAW.choice(stems)[: DRAW.randrange(1, 100)] + tokens(DRAW.randrange(30)), DRAW.random()
            await self.ask(name, [prompt], DRAW.choice([1, 2, 9, 40]), abort * 3 if abort < 0.33 else None)

        for wave in range(3):
            await asyncio.gather(*(one(f"storm-{wave}-{at}") for at in range(40)))
            await self.engine.tokenizer_manager.flush_cache()

    async def beam(self):
        await asyncio.gather(
            self.ask("beam", [tokens(9)], 8, checked=False, beam_width=3), self.ask("a", [tokens(9)], 20)
        )
        await self.ask("b", [tokens(9)], 20)

    async def many(self):
        """After each 1,000 requests it prints the scheduler's memory and the size of the watch's files."""
        scheduler = next(each for each in psutil.Process().children(recursive=True) if "scheduler" in each.name())
        stems, folder = [tokens(8) for _ in range(50)], os.environ.get("KVCONFORM_WATCH", "")
        for thousand in range(10):
            for hundred in range(10):
                prompts = [DRAW.choice(stems) + tokens(4) for _ in range(100)]
                await self.ask(f"many-{thousand}-{hundred}", prompts, 2, checked=False)
            size = sum(path.stat().st_size for path in Path(folder).glob("*/[!.]*")) if folder else 0
            print(
                f"after {thousand + 1},000 requests: {scheduler.memory_info().rss >> 10} KiB, files {size} bytes",
                flush=True,
            )

    async def wide(self):
        await self.ask("wide", [tokens(DRAW.randrange(8, 72)) for _ in range(256)], 60, checked=False, ignore_eos=True)


async def until_the_scheduler_dies(traffic):
    """The engine would wait for its answer for ever."""
    children, task = psutil.Process().children(recursive=True), asyncio.ensure_future(traffic)
    while not (await asyncio.wait([task], timeout=0.5))[0]:
        if not all(child.is_running() and child.status() != "zombie" for child in children):
            raise SystemExit("the scheduler died")
    task.result()


def time_the_watch():
    """Prints the time in the watch's observers and checks, over 40 steps that decode for 256 requests."""
    from kvconform.watch.taps import Taps

    guarded, steps, is_inside = Taps.guarded, {}, []

    def timed(taps, *args, **kwargs):
        if is_inside:
            return guarded(taps, *args, **kwargs)
        watch = taps._on_error.__self__
        step, is_inside[:], start = watch._journal.step, [True], time.perf_counter()
        result = guarded(taps, *args, **kwargs)
        if len(watch._rows.holders) == 256:
            steps[step] = steps.get(step, 0) + 1000 * (time.perf_counter() - start)
            if len(steps) == 45 and watch._journal.step > step:
                times = list(steps.values())[5:]
                print(f"after 40 steps: median {statistics.median(times):.2f} ms, most {max(times):.2f} ms", flush=True)
        is_inside.clear()
        return result

    Taps.guarded = timed


def main():
    import sglang

    if OURS["fork"]:
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda *_, **__: None
    model = tiny_model()
    model.save_pretrained(FOLDER.name)
    engine = sglang.Engine(model_path=FOLDER.name, **SERVER | SETUP)
    try:
        client = Client(engine, model)
        engine.loop.run_until_complete(until_the_scheduler_dies(getattr(client, OURS["traffic"] or "story")()))
        listening = [
            each
            for process in [psutil.Process(), *psutil.Process().children(True)]
            for each in process.net_connections()
        ]
        client.counts["addresses"] = sorted({each.laddr.ip for each in listening if each.status == "LISTEN"})
        print("counts:", json.dumps(client.counts), flush=True)
    finally:
        engine.shutdown()


if __name__ == "__main__":
    FOLDER = tempfile.TemporaryDirectory()
    on_a_cpu.stay_on_the_loopback_address(FOLDER.name)
# A spawned process imports this module too, so what follows reaches the scheduler.
on_a_cpu.install(OURS["model"], ngram=SETUP.get("speculative_algorithm") == "NGRAM")
if OURS["traffic"] == "wide":
    time_the_watch()
if OURS["bugs"] or OURS["record"]:
    from tests.live import bugs

    bugs.install(OURS["bugs"] or {}, OURS["record"])
if __name__ == "__main__":
    main()
