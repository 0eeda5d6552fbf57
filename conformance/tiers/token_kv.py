"""Stands in for the model: a slot's bytes, in every layer of every buffer, follow from one token id."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvconform.conformance.pools.fields import Field, Fields
from kvconform.conformance.pools.host.layout import device_views
from kvconform.contract.configs import Config
from kvconform.contract.tiers.group import PoolEntry
from kvconform.engine.errors import BadInputError


def device_fields(entry: PoolEntry, pool: Any) -> Fields:
    """Gives the device memory that an entry mirrors, with layers that count from 0.

    Where a buffer moves by whole pages, each slot is given an equal share of its page's bytes.
    """
    if isinstance(entry.host, Config):
        buffers = {name: dict(enumerate(views)) for name, views in device_views(pool, entry.host).items()}
    else:
        buffers = {
            f"buffer{number}": {
                at: pages.view(len(pages) * entry.page_size, 1, -1) for at, pages in enumerate(layers) if pages.numel()
            }
            for number, layers in enumerate(entry.host(pool))
        }
    return {
        f"device_{entry.name}_{name}": Field([*views.values()], [*views], entry.page_size)
        for name, views in buffers.items()
        if views
    }


class Marks:
    """A slot's words are the id times odd numbers, the first of which is 1. So a slot of zeros reads as id 0.

    No two buffers or layers have the same words. It keeps views of the pool and calls no getter, so it does not wait
    for loads.
    """

    def __init__(self, fields: Fields) -> None:
        by_id: dict[int, dict[str, Tensor]] = {}
        for name, field in fields.items():
            for layer_id, view in zip(field.layer_ids, field.views, strict=True):
                by_id.setdefault(layer_id, {})[name] = view.view(-1, *view.shape[-2:]).view(torch.uint8)
        self._names = [list(by_id[layer_id]) for layer_id in sorted(by_id)]
        self._layers = [list(by_id[layer_id].values()) for layer_id in sorted(by_id)]
        self.num_layers, self.num_slots = len(self._layers), len(self._layers[0][0])
        self._widths = [[view[0].numel() for view in views] for views in self._layers]
        if sum(self._widths[0]) < 8:
            raise BadInputError("a slot needs 8 bytes in each layer, to hold a token id")

    def of(self, token_ids: list[int]) -> list[NDArray[np.uint8]]:
        """For each layer, `[tokens, bytes]`."""
        *ends, width = np.cumsum([sum(widths) for widths in self._widths])
        odd = np.arange(-(-width // 8), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C16) + np.uint64(1)
        words = np.array(token_ids, np.int64).view(np.uint64)[:, None] * odd
        return np.split(words.view(np.uint8)[:, :width], ends, axis=1)

    def misread(self, slots: list[int], token_ids: list[int]) -> Iterator[str]:
        """Names each buffer and layer in which these slots lack the bytes of these ids."""
        for layer, (seen, due) in enumerate(zip(self.read_all(slots), self.of(token_ids), strict=True)):
            parts = np.split(seen != due, np.cumsum(self._widths[layer][:-1], dtype=int), axis=1)
            yield from (
                f"{name}, layer {layer}" for name, part in zip(self._names[layer], parts, strict=True) if part.any()
            )

    def write(self, slots: list[int], layers: list[NDArray[np.uint8]]) -> None:
        for views, widths, rows in zip(self._layers, self._widths, layers, strict=True):
            for view, part in zip(views, torch.split(torch.tensor(rows), widths, dim=1), strict=True):
                view[_index(slots, view)] = part.reshape(len(slots), *view.shape[1:]).to(view.device)

    def read(self, slots: list[int], layer: int) -> NDArray[np.uint8]:
        return torch.cat([view[_index(slots, view)].flatten(1) for view in self._layers[layer]], dim=1).cpu().numpy()

    def read_all(self, slots: list[int]) -> list[NDArray[np.uint8]]:
        return [self.read(slots, layer) for layer in range(len(self._layers))]

    def ids(self, layers: list[NDArray[np.uint8]]) -> list[int | None]:
        """From the leading layers. None where a slot's bytes are not all those of one id."""
        token_ids = np.frombuffer(layers[0][:, :8].tobytes(), np.int64).tolist()
        right = np.all([(seen == due).all(axis=1) for seen, due in zip(layers, self.of(token_ids), strict=False)], 0)
        return [token if whole else None for token, whole in zip(token_ids, right, strict=True)]


def _index(slots: list[int], view: Tensor) -> Tensor:
    return torch.tensor(slots, dtype=torch.int64, device=view.device)
