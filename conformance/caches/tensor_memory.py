"""How much tensor memory an object keeps alive, found with no knowledge of its fields."""

import gc
from types import FunctionType, ModuleType

from torch import Tensor


def tensor_bytes(holder: object, without: object) -> int:
    """The bytes of every storage that `holder` reaches and `without` does not. A view keeps its whole storage."""
    shared = _storages(without)
    return sum(size for address, size in _storages(holder).items() if address not in shared)


def _storages(root: object) -> dict[int, int]:
    storages, seen, waiting = {}, {id(root)}, [root]
    while waiting:
        each = waiting.pop()
        if isinstance(each, Tensor):
            storages[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
        elif not isinstance(each, type | ModuleType | FunctionType):  # These lead to all of the program.
            fresh = {id(other): other for other in gc.get_referents(each) if id(other) not in seen}
            seen.update(fresh)
            waiting += fresh.values()
    return storages
