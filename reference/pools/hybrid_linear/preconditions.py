"""What makes a call on the hybrid pool legal. The preconditions of its inner pool and its states apply too."""

from kvconform.reference.preconditions import require


def full_layer(layer_id: int, layer_ids: tuple[int, ...]) -> None:
    require(layer_id in layer_ids, f"layer {layer_id} is not one of the full-attention layers {layer_ids}")


def is_mla(use_mla: bool) -> None:
    require(use_mla, "the pool's rows are not MLA rows")


def own_backup(is_own: bool) -> None:
    require(is_own, "the backup is not of a hybrid pool")
