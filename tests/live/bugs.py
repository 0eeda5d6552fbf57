"""Bugs that are planted in a live SGLang scheduler. Each hits one request, once."""

import inspect
import os
import pkgutil

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

TREE = "mem_cache.unified_radix_cache.UnifiedRadixCache"
TABLE = "mem_cache.memory_pool.ReqToTokenPool"
RELEASE = "mem_cache.common.release_kv_cache"
BUGS = {}


def bug(*targets, within=None):
    """The bug replaces the targets that exist, when they are called for the request from a function `within`."""

    def register(function):
        BUGS[function.__name__] = targets, within, function
        return function

    return register


def allocators(method):
    classes = ["base.BaseTokenToKVPoolAllocator", "token.TokenToKVPoolAllocator", "paged.PagedTokenToKVPoolAllocator"]
    return [f"mem_cache.allocator.{name}.{method}" for name in classes]


SHARING = ("cache_unfinished_req", "checkpoint")


@bug(RELEASE)
def keeps_its_last_page(original, req, tree, **kwargs):
    req.kv.kv_committed_len = req.kv.kv_allocated_len = (req.kv.kv_allocated_len - 1) // tree.page_size * tree.page_size
    original(req, tree, **kwargs)


@bug(f"{TREE}._dec_req_lock", f"{TREE}.unlock", within=["release_kv_cache"])
def keeps_its_lock(original, *args, **kwargs):
    pass


@bug(f"{TREE}.dec_lock_ref", within=["release_kv_cache"])
def tree_ignores_an_unlock(original, *args, **kwargs):
    pass


@bug(f"{TABLE}.write", within=SHARING)
def row_keeps_its_duplicates(original, *args):
    pass


@bug(*allocators("free_segment"), within=SHARING)
def duplicates_are_not_freed(original, *args, **kwargs):
    pass


@bug(RELEASE)
def frees_twice(original, req, tree, **kwargs):
    last = tree.req_to_token_pool.req_to_token[req.kv.req_pool_idx, req.kv.kv_allocated_len - 1 :][:1].long()
    req.skip_radix_cache_insert = True
    original(req, tree, **kwargs)
    tree.token_to_kv_pool_allocator.free(last)


@bug(RELEASE)
def frees_a_page_of_the_tree(original, req, tree, **kwargs):
    first = tree.req_to_token_pool.req_to_token[req.kv.req_pool_idx, : tree.page_size].long()
    original(req, tree, **kwargs)
    tree.token_to_kv_pool_allocator.free(first)


@bug(f"{TABLE}.free")
def keeps_its_row(original, table, req):
    req.kv.req_pool_idx = None


@bug(RELEASE)
def is_never_released(original, *args, **kwargs):
    pass


@bug(*allocators("free_segments"))
def allocator_drops_a_free(original, *args):
    pass


@bug(
    "mem_cache.allocator.swa.SWATokenToKVPoolAllocator.free_swa",
    "mem_cache.allocator.swa.SWATokenToKVPoolAllocator.free_swa_segment",
)
def window_pages_are_not_freed(original, *args, **kwargs):
    pass


@bug(f"{TREE}.cache_unfinished_req", f"{TREE}.checkpoint")
def window_is_freed_early(original, tree, req, **kwargs):
    original(tree, req, **kwargs)
    row = tree.req_to_token_pool.req_to_token[req.kv.req_pool_idx, : req.kv.kv_allocated_len]
    tree.token_to_kv_pool_allocator.free_swa(row[-5:-4].to(torch.int64))


def _hits(rid, within, args):
    frames = [each.frame for each in inspect.stack(0)]
    reqs = [
        *args,
        *(
            frame.f_locals.get("req")
            for frame in frames
            if "req" in frame.f_code.co_varnames[: frame.f_code.co_argcount]
        ),
    ]
    is_within = within is None or any(frame.f_code.co_name in within for frame in frames)
    return is_within and any(getattr(req, "rid", None) == rid for req in reqs)


def install(planted, recording):
    os.environ.setdefault("SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE", "0" if len(planted) > 1 else "1")
    left = dict(planted)
    for name in planted:
        targets, within, function = BUGS[name]

        def hook(original, *args, name=name, within=within, function=function, **kwargs):
            if name in left and _hits(left[name], within, args):
                print(f"planted: {name} hits {left.pop(name)}", flush=True)
                return function(original, *args, **kwargs)
            return original(*args, **kwargs)

        for target in targets:
            owner, _, member = f"sglang.srt.{target}".rpartition(".")
            if member in vars(pkgutil.resolve_name(owner)):
                HookRegistry.register(f"{owner}.{member}", hook, HookType.AROUND)
    if recording:
        import kvconform

        builder = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator._build_token_to_kv_pool_allocator"
        HookRegistry.register(
            builder, lambda allocator, *_, **__: kvconform.record(allocator, recording.format(os.getpid()))
        )
