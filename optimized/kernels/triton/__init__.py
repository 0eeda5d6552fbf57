"""The kernels in Triton. They keep to what Triton 3.2 has."""

from kvconform.optimized.kernels import Kernels, portable
from kvconform.optimized.kernels.triton import blocks, pages, quantize, rows, table, transfer

KERNELS = Kernels(
    take=portable.KERNELS.take,
    extend=pages.extend,
    decode=pages.decode,
    release=pages.release,
    distinct_pages=portable.KERNELS.distinct_pages,
    first_slots=portable.KERNELS.first_slots,
    whole_pages=portable.KERNELS.whole_pages,
    map_keys=pages.map_keys,
    unmap=portable.KERNELS.unmap,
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
