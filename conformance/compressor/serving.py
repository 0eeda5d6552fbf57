"""Sequences that go through the step twice: as one whole prefill, and cut into prefill and decode calls.

Sequence `s` is whole in request row `2 * s`, and is cut in the row after.
"""

from dataclasses import dataclass, field

import msgspec
import numpy as np
import torch
from msgspec import UNSET
from torch import Tensor

from kvconform.conformance.compressor import operations as op
from kvconform.conformance.compressor.moves import Plan, Request, Tables, as_record
from kvconform.conformance.compressor.outputs import SameRows
from kvconform.conformance.compressor.plans import reads_tables, ring_size, row_size, window_size
from kvconform.engine.scenario import Call, Move, Session
from kvconform.engine.tensors import bits
from kvconform.engine.values import Value


@dataclass
class _Sequence:
    tokens: Tensor
    whole_rows: Tensor
    committed: int


@dataclass
class _Server:
    begun: "Begin | None" = None
    sequences: list[_Sequence] = field(default_factory=list)


class Begin(Move, frozen=True):
    """Draws the sequences and compresses each one whole. The cuts start after `cached_pages` shared pages."""

    lengths: list[int]
    dtype: op.FloatName = "float32"
    out_dtype: op.FloatName | None = None
    score_scale: int = 1
    cached_pages: int = 0
    strided: bool = False
    seed: int = 0
    skipped_pages: int = 0

    def play(self, session: Session) -> None:
        config, lengths = session.config, [length for length in self.lengths if length]
        if not lengths:
            return
        cached = self.cached_pages * config.swa_page_size if reads_tables(config) else 0
        room = max(lengths) + ring_size(config)  # Rejected draft tokens may run past a sequence's end.
        Tables(2 * len(lengths), room, self.seed, self.cached_pages, self.skipped_pages).play(session)
        tokens = self.draw(sum(lengths), row_size(config))
        Plan([Request(2 * at, 0, length) for at, length in enumerate(lengths)], name="plan").play(session)
        rows = self.compress(session, tokens, UNSET).tensor
        parts = (torch.split(tokens, lengths), torch.split(rows, [n // config.compress_ratio for n in lengths]))
        server = session.memory(_Server)
        server.begun, server.sequences = self, [_Sequence(*each, cached) for each in zip(*parts, strict=True)]

    def draw(self, num_rows: int, num_columns: int, stream: int = 0) -> Tensor:
        """Rows of values and scores. Some are -0, and some lie halfway between two bfloat16 numbers."""
        generator = np.random.RandomState([self.seed, stream])
        numbers = torch.from_numpy(generator.standard_normal((num_rows, num_columns))).float()
        numbers[:, num_columns // 2 :] *= self.score_scale
        flat = bits(numbers).view(-1)
        flat[::5] = flat[::5] & ~0xFFFF | 0x8000
        numbers.view(-1)[3::31] = -0.0
        return numbers.to(getattr(torch, self.dtype))

    def compress(self, session: Session, tokens: Tensor, returns: Value) -> Value:
        """A model keeps its bias in float32, whatever the input's dtype."""
        ape = msgspec.structs.replace(self, dtype="float32", score_scale=1).draw(
            window_size(session.config), session.config.head_dim, stream=1
        )
        step = op.Compress("plan", as_record(tokens, self.strided), as_record(ape, self.strided), self.out_dtype)
        return session.perform(Call(step, returns))


class Piece(msgspec.Struct, frozen=True):
    """So many tokens of a sequence, then draft tokens that will be rejected."""

    sequence: int
    num_tokens: int = 1
    num_rejected: int = 0


class Advance(Move, frozen=True):
    """One call. With a pool in the input's dtype, the reference owes the rows of the whole prefill, bit for bit."""

    pieces: list[Piece]
    decode: bool = False
    graph: bool = False
    on_device: bool = False
    padding: int = 0

    def play(self, session: Session) -> None:
        server, config, ratio = session.memory(_Server), session.config, session.config.compress_ratio
        if server.begun is None:
            return
        requests, inputs, due, num_rows = [], [], [], 0
        places: list[int] = []
        for at, piece in {piece.sequence % len(server.sequences): piece for piece in self.pieces}.items():
            sequence = server.sequences[at]
            start = sequence.committed
            accepted = sequence.tokens[start : start + (1 if self.decode else piece.num_tokens)]
            if len(accepted) == 0:
                continue
            rejected = 0 if self.decode else min(piece.num_rejected, max(_rollback(session) - len(accepted), 0))
            requests.append(Request(2 * at + 1, start, len(accepted) + rejected))
            inputs += [accepted, server.begun.draw(rejected, row_size(config), stream=2 + start)]
            sequence.committed += len(accepted)
            due.append(sequence.whole_rows[start // ratio : sequence.committed // ratio])
            places += range(num_rows, num_rows + len(due[-1]))
            num_rows += (sequence.committed + rejected) // ratio - start // ratio
        if requests:
            on_device = self.on_device and config.layout == "paged"
            Plan(requests, self.decode, self.graph, on_device, self.padding, name="plan").play(session)
            same = SameRows(torch.cat(due), rows=places) if config.dtype == server.begun.dtype else UNSET
            server.begun.compress(session, torch.cat(inputs), same)


def _rollback(session: Session) -> int:
    """The longest extend of which any tokens after the first can be taken back."""
    config = session.config
    return ring_size(config) - window_size(config) + 2 if config.write_pad_rule == "ring" else 0
