"""What the drafters that run a network share. Their rounds take time, so each is weighed beforehand."""

from abc import abstractmethod
from collections.abc import Generator, Mapping

from ..events import SampledToken
from ..scheduling.sequence import Chunk, Sequence
from .acceptance import Acceptance
from .drafter import Drafter, Rounds, Wish

Sampled = Generator[dict[Sequence, SampledToken], None, None]


class ModelDrafter(Drafter):
    most_sequences: int

    def __init__(self) -> None:
        self.acceptance = Acceptance()

    @abstractmethod
    def sample_rounds(self, wishes: Mapping[Sequence, Wish], most: int) -> Sampled:
        """As `rounds`."""

    def rounds(self, wishes: Mapping[Sequence, Wish], most: int) -> Rounds:
        sampling = self.sample_rounds(wishes, most)
        try:
            for ahead, found in enumerate(sampling):
                yield {
                    each: self.acceptance.guess(
                        each, ahead, token, greedy=not wishes[each].sampler.temperature
                    )
                    for each, token in found.items()
                }
        finally:
            sampling.close()

    def observe(self, chunks: list[Chunk]) -> None:
        self.acceptance.judge(chunk.sequence for chunk in chunks)

    def observe_ahead(self, chunks: list[Chunk]) -> None:
        self.acceptance.judge(chunk.sequence for chunk in chunks)

    def forget(self, sequence: Sequence) -> None:
        self.acceptance.forget(sequence)
