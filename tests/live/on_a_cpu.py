"""What an SGLang engine lacks on a CPU with no `sgl_kernel`. None of it is in the memory layer."""

import os
import sys
import types
from importlib.machinery import ModuleSpec

import torch

ATTENTION = "sglang.srt.layers.attention.torch_native_backend.TorchNativeAttnBackend"


def stay_on_the_loopback_address(folder):
    os.environ.update(TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    os.environ.update(SGLANG_HOST_IP="127.0.0.1", HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/store"


def module(name, **members):
    made = sys.modules[name] = types.ModuleType(name)
    vars(made).update(members, __spec__=ModuleSpec(name, None), __path__=[])


def attend(self, q, k, v, layer, batch, save_kv_cache=True, **_):
    """Attention by the request table, for every mode. SGLang's own reads a window's buffer with the full pool's slots,
    and cannot verify a tree of drafts."""
    from sglang.srt.mem_cache.memory_pool import KVWriteLoc

    pool, window = self.token_to_kv_pool, layer.sliding_window_size
    has_window = window is not None and window > -1
    translate = getattr(pool, "translate_loc_from_full_to_swa", None)
    loc = KVWriteLoc(batch.out_cache_loc)
    if translate and hasattr(loc, "swa_loc"):
        loc.swa_loc = translate(loc.loc)
    elif translate:
        loc.window_locs = {pool.WINDOW_SUB_POOL: translate(loc.loc)}
    pool.set_kv_buffer(layer, loc, k, v)
    lengths, tree = batch.seq_lens.tolist(), None
    if batch.forward_mode.is_target_verify():
        counts, tree = [batch.spec_info.draft_token_num] * len(lengths), batch.spec_info.custom_mask
        lengths = [length + count for length, count in zip(lengths, counts, strict=True)]
    else:
        counts = [1] * len(lengths) if batch.forward_mode.is_decode() else batch.extend_seq_lens.tolist()
    queries, outputs = q.view(-1, layer.tp_q_head_num, layer.qk_head_dim).split(counts), []
    for query, row, length in zip(queries, batch.req_pool_indices.tolist(), lengths, strict=True):
        slots = self.req_to_token_pool.req_to_token[row, :length].long()
        slots = translate(slots) if translate and has_window else slots
        behind = torch.arange(length - len(query), length)[:, None] - torch.arange(length)
        mask = (behind >= 0) & (behind <= window if has_window else True)
        if tree is not None:
            mask, tree = tree[: mask.numel()].view(mask.shape), tree[mask.numel() :]
        keys, values = (
            buffer[slots].repeat_interleave(query.shape[1] // buffer.shape[1], 1)
            for buffer in pool.get_kv_buffer(layer.layer_id)
        )
        scores = (torch.einsum("qhd,khd->hqk", query, keys) * layer.scaling).masked_fill(~mask, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1))
    return torch.cat(outputs)


def link_drafts(mask, lengths, positions, index, first_child, next_sibling, batch_size, width):
    first_child.fill_(-1)
    next_sibling.fill_(-1)
    index.copy_(torch.arange(batch_size * width).view(batch_size, width))
    ancestors = mask.view(batch_size, width, width).tril(-1)
    positions.copy_((lengths[:, None] + ancestors.sum(-1)).flatten())
    for request in range(batch_size):
        for token in range(width - 1, 0, -1):
            parent = int(ancestors[request, token].nonzero()[-1])
            next_sibling[request, token], first_child[request, parent] = first_child[request, parent].item(), token


def install(model, ngram):
    module("vllm")
    module("vllm._custom_ops", rotary_embedding=None)
    import sglang
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for name in ("forward_extend", "forward_decode") if model == "window" or ngram else ():
        HookRegistry.register(f"{ATTENTION}.{name}", attend, HookType.REPLACE)
    if model == "window" and sglang.__version__.startswith("0."):  # 0.5.19 gives Gemma 2 no window pool.
        from sglang.srt.arg_groups import model_override_base, model_overrides  # noqa: F401

        model_override_base._MODEL_OVERRIDE_FNS.pop("Gemma2ForCausalLM")
    if model == "mla":  # `torch_native` can attend only over the latent rows.
        dispatch = "sglang.srt.models.deepseek_v2.DeepseekV2AttentionMLA.dispatch_attn_forward_method"
        HookRegistry.register(dispatch, lambda method, *_, **__: type(method).MLA)
    if ngram:
        from sglang.kernels.ops.speculative import cache_locs, spec_tree
        from sglang.srt.speculative import eagle_utils

        for each in (cache_locs, spec_tree, eagle_utils):
            each._is_xpu = True  # Those branches are Triton kernels, which the interpreter can run.
        module("sgl_kernel.speculative", reconstruct_indices_from_tree_mask=link_drafts)
