"""The kernels in Triton. They keep to what Triton 3.2 has."""

from kvconform.optimized.kernels import Kernels, fused, portable
from kvconform.optimized.kernels.triton import blocks, layer_store, move, pages, quantize, rows, table, transfer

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
    move=move.move,
    quantize=quantize.quantize,
    quantize_blocks=blocks.quantize_blocks,
    copy=transfer.copy,
    prepare_store=fused(layer_store.LayerStore, store=rows.store),
    prepare_move=fused(move.prepare_move, move=move.move, copy=transfer.copy),
)
