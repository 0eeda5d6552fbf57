"""Calls on pool.mla_indexed that break a precondition. With `debug` on, each is refused, and not one byte changes."""

from collections.abc import Iterator

from kvconform.conformance.pools.mla_indexed import operations as op
from kvconform.conformance.pools.mla_indexed.components import INDEXED
from kvconform.conformance.pools.mla_indexed.stories import MLA_SHAPE
from kvconform.conformance.pools.stories import rows
from kvconform.contract.pools.mla_indexed import MlaIndexedConfig
from kvconform.engine.component import Operation
from kvconform.engine.scenario import Call, Case, Scenario


def cases() -> Iterator[Case]:
    one, two, three, four = (rows("float16", [1] * width, [2] * width) for width in (1, 2, 3, 4))
    wrong: dict[str, list[Operation]] = {
        "slot-out-of-range": [
            *(op.SetIndexK(3, [4, slot], four) for slot in (12, -1)),
            *(op.SetKv(3, [4, slot], two, one) for slot in (12, -1)),
        ],
        "repeated-slot": [op.SetIndexK(3, [5, 5], four), op.SetKv(3, [5, 5], three)],
        "layer-out-of-range": [op.SetIndexK(2, [4, 5], four), op.SetIndexK(5, [4, 5], four), op.ReadIndexK(2, [4])],
        "wrong-shape": [
            *(op.SetIndexK(3, [4, 5], three), op.SetIndexK(3, [4], four)),
            *(op.SetKv(3, [4, 5], two), op.SetKv(3, [4, 5], two, two), op.SetKv(3, [4, 5], three, one)),
        ],
    }
    config = MlaIndexedConfig(**MLA_SHAPE, dtype="float16", index_head_dim=4, debug=True)
    for name, operations in wrong.items():
        steps = [Call(each, illegal=True) for each in operations]
        yield Case.fixed(f"illegal/{name}", "standard", Scenario(INDEXED, config, steps, fill=0))
