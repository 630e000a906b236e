"""Drafts with the model's own MTP head, whose KV cache is in the model's pages.

A page's last entry depends on the token after it, which the page's hash does not cover. After a prefix
cache hit that entry may be another prompt's, which can cost acceptance but never changes a reply.
"""

from collections.abc import Mapping
from contextlib import ExitStack

from ..planning.plan import Capacity
from ..runtime.model_runner import NativeRunner
from ..scheduling.scheduler import Scheduler
from ..scheduling.sequence import Chunk, GivenChunk, Sequence
from .drafter import Wish
from .model_drafter import ModelDrafter, Sampled


class MtpDrafter(ModelDrafter):
    def __init__(self, runner: NativeRunner, scheduler: Scheduler, capacity: Capacity) -> None:
        super().__init__()
        self._runner, self._scheduler, self.most_sequences = runner, scheduler, capacity.speculating_rows
        # For each sequence of the latest step: its row of the kept states, and the position that that is of.
        self._kept: dict[Sequence, tuple[int, int]] = {}

    def observe(self, chunks: list[Chunk]) -> None:
        super().observe(chunks)
        shifted, rows, first_row, self._kept = list[Chunk](), [], 0, {}
        for index, chunk in enumerate(chunks):
            sequence, end = chunk.sequence, chunk.start + chunk.size
            following = (*sequence.tokens[chunk.start + 1 : end + 1], *[0] * (end + 1 - len(sequence.tokens)))
            shifted.append(GivenChunk(sequence, chunk.start, end, given=following[: chunk.size]))
            position = max(chunk.start, min(end, len(sequence.tokens) - 1) - 1)
            rows.append(first_row + position - chunk.start)
            self._kept[sequence], first_row = (index, position), first_row + chunk.size
        self._runner.run_head(shifted, [], rows)

    def observe_ahead(self, chunks: list[Chunk]) -> None:
        super().observe_ahead(chunks)
        self._kept = {chunk.sequence: (index, chunk.start) for index, chunk in enumerate(chunks)}

    def sample_rounds(self, wishes: Mapping[Sequence, Wish], most: int) -> Sampled:
        kept, self._kept = self._kept, {}  # the first round overwrites them
        rows = {
            each: row for each, (row, at) in kept.items() if each in wishes and at == len(each.tokens) - 2
        }
        tokens = {each: each.tokens[-1] for each in rows}
        with ExitStack() as lent:
            # The first two rounds are at positions that the sequence has already.
            room = {
                each: 2 + lent.enter_context(self._scheduler.looking_ahead(each, max(0, most - 2)))
                for each in rows
            }
            for ahead in range(most):
                if not (going := [each for each in rows if ahead < room[each]]):
                    return
                chunks: list[Chunk] = [
                    GivenChunk(each, at, at + 1, given=(tokens[each],), sampled_rows=1)
                    for each in going
                    for at in [len(each.tokens) - 2 + ahead]
                ]
                samplers = [wishes[each].sampler.for_drafting(ahead) for each in going]
                found = dict(
                    zip(
                        going,
                        self._runner.run_head(chunks, samplers, [*map(rows.__getitem__, going)]),
                        strict=True,
                    )
                )
                rows = {each: row for row, each in enumerate(going)}
                tokens = {each: sampled.token for each, sampled in found.items()}
                yield found

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        self._kept.pop(sequence, None)
