"""Drafts with a smaller model, which has a scheduler and a KV cache of its own.

It follows a sequence only once it is asked for a draft, so a prompt's first token never waits for it. Its own
guesses are never committed: the next first round runs the tokens that really came.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from ..events import SampledToken
from ..planning.plan import Capacity, pages_for
from ..runtime.model_runner import NativeRunner
from ..scheduling.scheduler import Scheduler
from ..scheduling.sequence import Chunk, GivenChunk, Sequence
from .drafter import Wish
from .model_drafter import ModelDrafter, Sampled


class DraftModel(ModelDrafter):
    def __init__(self, runner: NativeRunner, capacity: Capacity, target_vocab_size: int) -> None:
        super().__init__()
        self._runner, self._capacity, self.scheduler = runner, capacity, Scheduler(capacity)
        self._known_ids = min(target_vocab_size, runner.spec.vocab_size)
        self.most_sequences, self._twins = capacity.sequences, dict[Sequence, Sequence]()

    def sample_rounds(self, wishes: Mapping[Sequence, Wish], most: int) -> Sampled:
        found = self._catch_up(wishes)
        with ExitStack() as lent:
            twins = {each: self._twins[each] for each in found}
            room = {
                each: lent.enter_context(self.scheduler.looking_ahead(twin, most - 1))
                for each, twin in twins.items()
            }
            spare = {each: lent.enter_context(self._spare_state()) for each in twins}
            for ahead in range(most):
                if found := {each: token for each, token in found.items() if token.token < self._known_ids}:
                    yield found
                if not (going := [each for each in found if ahead < room[each] and spare[each] >= 0]):
                    return
                chunks: list[Chunk] = []
                for each in going:
                    twin, slots = twins[each], (spare[each] if ahead else twins[each].slots[0], spare[each])
                    at = len(twin.tokens) + ahead
                    chunks.append(GivenChunk(twin, at, at + 1, (), (found[each].token,), 1, slots))
                samplers = [wishes[each].sampler.for_drafting(ahead + 1) for each in going]
                found = dict(zip(going, self._runner.run(chunks, samplers), strict=True))

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        if twin := self._twins.pop(sequence, None):
            self.scheduler.remove(twin)

    def _catch_up(self, wishes: Mapping[Sequence, Wish]) -> dict[Sequence, SampledToken]:
        """One step, so that a stream goes on while a long prompt is read. It gives the first guesses."""
        followed = self._that_fit(wishes)
        for sequence in [each for each in self._twins if each not in followed]:
            self.scheduler.remove(self._twins.pop(sequence))  # prefix caching keeps its work
        for sequence in followed:
            if twin := self._twins.get(sequence):
                twin.tokens.extend(self._readable(sequence, len(twin.tokens)))
            else:
                twin = self._twins[sequence] = Sequence(self._readable(sequence, 0), sequence.turn_ends)
                twin.prompt_length = sequence.prompt_length
                self.scheduler.add(twin)
        owners, chunks = {twin: each for each, twin in self._twins.items()}, self.scheduler.next_batch()
        sampling = [owners[chunk.sequence] for chunk in chunks if chunk.samples]
        samplers = [wishes[each].sampler.for_drafting(0) for each in sampling]
        found = dict(zip(sampling, self._runner.run(chunks, samplers), strict=True)) if chunks else {}
        self.scheduler.commit(chunks)
        return found

    def _that_fit(self, wishes: Mapping[Sequence, Wish]) -> list[Sequence]:
        """Together, so that none is ever preempted and computed again."""
        fitting, pages = list[Sequence](), self._capacity.pages
        for sequence in wishes:
            needed = pages_for(len(sequence.tokens)) + 1
            if needed <= pages and len(sequence.tokens) < self._capacity.context_tokens:
                fitting.append(sequence)
                pages -= needed
        return fitting[: self.most_sequences]

    def _readable(self, sequence: Sequence, start: int) -> Iterator[int]:
        return (token if token < self._known_ids else 0 for token in sequence.tokens[start:])

    @contextmanager
    def _spare_state(self) -> Iterator[int]:
        """A slot for the linear-attention state after its guesses, or -1 if none is free."""
        states = self.scheduler.states
        if not (states and states.pool.can_supply(1)):
            yield -1 if states else 0
            return
        slot = states.pool.take()
        try:
            yield slot
        finally:
            states.pool.release(slot)
