"""The kernels as vectorised PyTorch, for any device."""

from kvconform.optimized.kernels import Kernels
from kvconform.optimized.kernels.portable import blocks, pages, quantize, rows, table, transfer

KERNELS = Kernels(
    take=pages.take,
    extend=pages.extend,
    decode=pages.decode,
    release=pages.release,
    distinct_pages=pages.distinct_pages,
    first_slots=pages.first_slots,
    whole_pages=pages.whole_pages,
    map_keys=pages.map_keys,
    unmap=pages.unmap,
    last_loc=table.last_loc,
    write_run=table.write_run,
    write_cells=table.write_cells,
    store=rows.store,
    gather=rows.gather,
    move=rows.move,
    quantize=quantize.quantize,
    quantize_blocks=blocks.quantize_blocks,
    copy=transfer.copy,
)
