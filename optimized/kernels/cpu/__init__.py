"""The kernels for tensors on the CPU, in NumPy over the tensors' own memory.

A small NumPy call costs a third of a PyTorch one, and NumPy indexes whole rows with `memcpy`. Here a read of a
tensor waits for nothing, so these kernels may branch on values.
"""

from dataclasses import replace

from kvconform.optimized.kernels import fused, portable
from kvconform.optimized.kernels.cpu import blocks, pages, rows, table

KERNELS = replace(
    portable.KERNELS,
    take=pages.take,
    extend=pages.extend,
    decode=pages.decode,
    release=pages.release,
    release_distinct=fused(pages.release_distinct, release=pages.release, distinct_pages=pages.distinct_pages),
    distinct_pages=pages.distinct_pages,
    first_slots=pages.first_slots,
    whole_pages=pages.whole_pages,
    map_keys=pages.map_keys,
    unmap=pages.unmap,
    last_loc=table.last_loc,
    write_cells=table.write_cells,
    prepare_run=fused(table.prepare_run, write_run=portable.KERNELS.write_run),
    store=rows.store,
    gather=rows.gather,
    move=rows.move,
    quantize=rows.quantize,
    quantize_blocks=blocks.quantize_blocks,
    copy=rows.copy,
)
