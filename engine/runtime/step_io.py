"""Python's side of a step: one piece of memory goes to the device, and one comes back."""

from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from ...kernels.interface import HostMirror
from ...kernels.layouts import MAX_TOP_LOGPROBS
from ..events import SampledToken
from ..planning.plan import Part, Plan, pages_for
from ..scheduling.sequence import Chunk
from .sampler import SAMPLING_FIELDS, Sampler
from .vision.placing import PicturePlacer

# Added to a logit, this makes its token the greedy choice, whose logprob is still the model's own.
_DECISIVE = 1e30


class PromptToken(NamedTuple):
    """A token of a prompt, to be scored from a row of the step's final states."""

    row: int
    token: int
    top_count: int


class Rollback(NamedTuple):
    """One chunk of a step that had draft tokens."""

    size: int
    kept: int  # of its tokens, which are now to change its linear-attention state
    slots: tuple[int, int]  # as in `Batch`


def given_tokens(chunks: list[Chunk], vocab_size: int) -> list[PromptToken]:
    given, first_row = [], 0
    for chunk in chunks:
        tokens, top_count = chunk.sequence.tokens, min(chunk.sequence.likeliest, MAX_TOP_LOGPROBS, vocab_size)
        given += [PromptToken(first_row + at - chunk.start, tokens[at + 1], top_count) for at in chunk.scored]
        first_row += chunk.size
    return given


def sampled_token(ids: Sequence[int], logprobs: Sequence[float]) -> SampledToken:
    """From a row of `SamplerOutput`."""
    return SampledToken(ids[0], logprobs[0], dict(zip(ids[1:], logprobs[1:], strict=True)))


def _repeated(value: int, count: int) -> "array[int]":
    return array("i", [value]) * count


class StepIO:
    def __init__(
        self,
        plan: Plan,
        inputs: HostMirror,
        outputs: HostMirror,
        part: Part | None = None,
        placer: PicturePlacer | None = None,
    ) -> None:
        """For the plan's first part, unless another is given."""
        self._inputs, self._outputs, part = inputs, outputs, part or plan.decoder
        self._table_width, self._edits_at = pages_for(plan.max_model_len), part.offsets["edits"].start
        self._short_rope_at, self._placer = plan.max_model_len, placer
        self._host: dict[str, Any] = {}
        for buffer in part.buffers:
            if mirror := {"inputs": inputs, "outputs": outputs}.get(buffer.arena):
                raw = mirror.host[part.offsets[buffer.name]]
                self._host[buffer.name] = raw.cast("i") if buffer.dtype == "int32" else raw.cast("f")
        self._mask_bytes = inputs.host[part.offsets["edits"]]
        self._unanswered = False  # the device may still be reading what was last sent

    def send(
        self,
        chunks: list[Chunk],
        samplers: list[Sampler],
        tokens: int,
        rows: int,
        head_rows: Sequence[int] = (),
    ) -> None:
        """Padded to that many tokens and that many rows of logits. `head_rows` are as `MtpHead` says."""
        self._await_answer()
        self._write_batch(chunks, tokens)
        if self._placer:
            self._placer.write(self._host, chunks, tokens)
        if "mtp.rows" in self._host:
            self._write_for_head(tokens, head_rows or range(min(tokens, len(chunks))))
        words = self._write_masks(samplers, rows, self._write_sampling(samplers, rows))
        self._inputs.send(self._edits_at + 4 * words)

    def send_rollback(self, rollbacks: Sequence[Rollback]) -> None:
        starts, slots = self._host["rollback_starts"], self._host["rollback_slots"]
        both = (run for size, kept, own in rollbacks for run in ((kept, own), (size - kept, (-1, -1))))
        runs = [(count, own) for count, own in both if count]  # a step has no more sequences than tokens
        ends = [*accumulate(count for count, _ in runs)]
        starts[1:] = array("i", ends) + _repeated(ends[-1], len(starts) - 1 - len(ends))
        slots[: 2 * len(runs)] = array("i", (slot for _, own in runs for slot in own))
        self._inputs.send(self._edits_at)
        self.expect_no_answer()

    def expect_no_answer(self) -> None:
        """Nothing will be received for what was just sent, so the next `send` must wait for it itself."""
        self._unanswered = True

    def _await_answer(self) -> None:
        if self._unanswered:
            self._inputs.wait()
            self._unanswered = False

    def _write_for_head(self, tokens: int, rows: Sequence[int]) -> None:
        own, order = self._host["mtp.rows"], self._host["mtp.order"]
        own[: len(rows)], own[len(rows) :] = array("i", rows), _repeated(0, len(own) - len(rows))
        order[0 : 2 * tokens : 2] = array("i", range(tokens))
        order[1 : 2 * tokens : 2] = array("i", range(tokens, 2 * tokens))

    def send_given(self, given: list[PromptToken]) -> None:
        """For prompt logprobs: greedy sampling that can only choose these tokens, after the step."""
        host = self._host
        for row, each in enumerate(given):
            host["last_rows"][row], host["top_count"][row] = each.row, each.top_count
            host["temperature"][row], host["mask_starts"][row], host["edit_starts"][row + 1] = 0, -1, row + 1
            host["edits"][3 * row : 3 * row + 3] = array("f", (each.token, 1, _DECISIVE))
        self._inputs.send(self._edits_at + 4 * 3 * len(given))

    def receive(self, rows: Sequence[Sampler | PromptToken]) -> list[SampledToken]:
        self._outputs.receive()
        return self.read(rows)

    def receive_later(self) -> Callable[[], None]:
        return self._outputs.receive_later()

    def read(self, rows: Sequence[Sampler | PromptToken]) -> list[SampledToken]:
        """As last received."""
        return [self._read_sampled(row, each.top_count) for row, each in enumerate(rows)]

    def expert_counters(self) -> list[int]:
        """As last received."""
        return [*self._host["expert_counters"]]

    def _write_batch(self, chunks: list[Chunk], tokens: int) -> None:
        host, end, sampled = self._host, 0, 0
        for index, chunk in enumerate(chunks):
            start, end, after = end, end + chunk.size, chunk.start + chunk.size
            host["ids"][start:end] = chunk.ids
            host["positions"][start:end] = array("i", range(chunk.start, after))
            shift = self._short_rope_at * chunk.sequence.short
            host["rope_positions"][start:end] = array("i", range(chunk.start + shift, after + shift))
            host["sequence_ids"][start:end] = _repeated(index, end - start)
            host["query_starts"][index] = start
            first, pages = index * self._table_width, chunk.sequence.pages
            host["page_table"][first : first + len(pages)] = pages
            if held := chunk.sequence.window_pages[chunk.sequence.window_start :]:
                first += chunk.sequence.window_start
                host["window_table"][first : first + len(held)] = held
            if "slots" in host:
                host["slots"][2 * index], host["slots"][2 * index + 1] = chunk.slots
            for row in range(end - chunk.rows, end):
                host["last_rows"][sampled] = row
                sampled += 1
        host["query_starts"][len(chunks) :] = _repeated(end, len(host["query_starts"]) - len(chunks))
        # The old ids, RoPE positions and rows are still valid, so padding needs only a position of -1.
        host["positions"][end:tokens] = _repeated(-1, tokens - end)

    def _write_sampling(self, samplers: list[Sampler], rows: int) -> int:
        host, words = self._host, 0
        for row, sampler in enumerate(samplers):
            for name in SAMPLING_FIELDS:
                host[name][row] = getattr(sampler, name)
            host["edits"][words : words + len(sampler.edits)] = sampler.edits
            words += len(sampler.edits)
            host["edit_starts"][row + 1] = words // 3
        for row in range(len(samplers), rows):  # the cheapest sampling there is
            host["temperature"][row] = host["top_count"][row] = 0
            host["edit_starts"][row + 1] = words // 3
        return words

    def _write_masks(self, samplers: list[Sampler], rows: int, words: int) -> int:
        """After that many words of edits. Says how many words there are then."""
        self._host["mask_starts"][:rows] = _repeated(-1, rows)
        for row, sampler in enumerate(samplers):
            if sampler.mask:
                self._host["mask_starts"][row] = words
                self._mask_bytes[4 * words : 4 * words + len(sampler.mask)] = sampler.mask
                words += len(sampler.mask) // 4
        return words

    def _read_sampled(self, row: int, top_count: int) -> SampledToken:
        first = row * (1 + MAX_TOP_LOGPROBS)
        ids, logprobs = (
            self._host[name][first : first + 1 + top_count] for name in ("sampled_ids", "sampled_logprobs")
        )
        return sampled_token(ids, logprobs)
