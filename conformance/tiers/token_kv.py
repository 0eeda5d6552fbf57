"""Stands in for the model: a slot's bytes, in every layer, follow from one token id."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvconform.conformance.pools.fields import Fields
from kvconform.engine.errors import BadInputError


class Marks:
    """A slot's words are the id times odd numbers, the first of which is 1. So a slot of zeros reads as id 0.

    It keeps views of the pool and calls no getter, so it does not wait for loads.
    """

    def __init__(self, fields: Fields) -> None:
        self._layers = [
            [view.view(-1, *view.shape[-2:]).view(torch.uint8) for view in views]
            for views in zip(*(field.views for field in fields.values()), strict=True)
        ]
        self.num_slots = len(self._layers[0][0])
        self._widths = [view[0].numel() for view in self._layers[0]]
        if sum(self._widths) < 8:
            raise BadInputError("a slot needs 8 bytes in each layer, to hold a token id")

    def of(self, token_ids: list[int]) -> list[NDArray[np.uint8]]:
        """For each layer, `[tokens, bytes]`."""
        width, num_layers = sum(self._widths), len(self._layers)
        odd = np.arange(-(-width * num_layers // 8), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C16) + np.uint64(1)
        words = np.array(token_ids, np.int64).view(np.uint64)[:, None] * odd
        return np.split(words.view(np.uint8)[:, : width * num_layers], num_layers, axis=1)

    def write(self, slots: list[int], layers: list[NDArray[np.uint8]]) -> None:
        for views, rows in zip(self._layers, layers, strict=True):
            for view, part in zip(views, torch.split(torch.tensor(rows), self._widths, dim=1), strict=True):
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
