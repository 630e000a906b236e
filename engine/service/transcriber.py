"""A loaded Whisper model. It transcribes one recording at a time, on a thread of its own."""

import asyncio
import gc
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ...kernels.interface import Resources, Unavailable, first_line
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.sources.source import Folder, read_config
from ..errors import BadCheckpoint, BadRequest, DoesNotFit, Error, NotReady, Unsupported
from ..events import Progress
from ..transcription.audio import Recording
from ..transcription.transcript import Options, Transcript
from .memory import MemoryUse
from .turns import turn_on

if TYPE_CHECKING:
    from ..transcription.decoding import Decoder
    from .startup import Start

_Result = TypeVar("_Result")
_Check = Callable[[], None]


@dataclass(frozen=True)
class PreparedTranscriber:
    start: "Start"

    def load(self) -> "Transcriber":
        start, checkpoint = self.start, self.start.model.checkpoint
        try:
            checkpoint.source.fetch(checkpoint.small_files, start.listener.on_progress)
            return Transcriber(start, *start.download())
        except BaseException:
            start.reservation.release()
            raise


class Transcriber:
    def __init__(self, start: "Start", folder: Folder, checkpoint: Checkpoint) -> None:
        start.listener.on_progress(Progress("Loading through transformers"))
        from ...kernels.reference import ReferenceBackend

        self.model, self.plan, self._reservation = start.model, start.plan, start.reservation
        plan, self._decoder = self.plan, None
        self.memory: Mapping[str, MemoryUse] = {
            plan.device: MemoryUse(start.planner.problem.device, plan.buffer_bytes)
        }
        self._seed = start.planner.problem.settings.seed
        try:
            resources = Resources(plan.threads, Path(), lambda _: None, plan.device, plan.decoder.device_uuid)
            self._backend = ReferenceBackend(resources)
            self._decoder = self._loaded(start, folder, checkpoint)
        except Unavailable as failure:
            raise Unsupported(failure.cause, f"{failure.fix} Or use --device cpu.") from None
        except MemoryError as error:
            fix = "Its plan is only an estimate. Free some memory, or choose a smaller model."
            raise DoesNotFit(f"Memory ran out on {plan.device} ({first_line(error)}).", fix) from None
        # A damaged file is refused without waiting for the recordings before it.
        self._checking = ThreadPoolExecutor(1, "snugllm-audio")
        self._running = ThreadPoolExecutor(1, "snugllm-whisper")

    def _loaded(self, start: "Start", folder: Folder, checkpoint: Checkpoint) -> "Decoder":
        import torch

        from ..runtime.transformers_runner import quietly
        from ..transcription.decoding import Decoder
        from ..transcription.network import Network
        from ..transcription.vocabulary import Vocabulary

        device = self._backend.gpu.device if self._backend.gpu else torch.device("cpu")
        generation = read_config(folder, "generation_config.json")
        try:
            with quietly(), self._backend.active():
                vocabulary = Vocabulary(folder.path, self.model.spec.vocab_size)
                network = Network(checkpoint, self.plan.dtype, device)
                network.load(folder, checkpoint, start.listener.on_progress)
        except (Error, MemoryError):
            raise
        except Exception as error:
            found = f"transformers could not load {self.plan.model} ({first_line(error)})."
            raise BadCheckpoint(found, "Check that its files are whole.") from None
        rules = generation if generation.values else checkpoint.config
        return Decoder(network, vocabulary, rules, self.plan.max_model_len)

    def check_ready(self) -> "Decoder":
        if (decoder := self._decoder) is None:
            raise NotReady("The model has been unloaded.", "Send the request again.")
        return decoder

    def close(self) -> None:
        self._decoder = None
        for threads in (self._checking, self._running):
            threads.shutdown()
        gc.collect()  # the network's hooks refer to it
        self._backend.close()
        self._reservation.release()

    def options(
        self, language: str, prompt: str, temperature: float, seed: int | None, *, times_words: bool
    ) -> Options:
        """Checked against the model."""
        decoder, most_tokens = self.check_ready(), self.plan.max_model_len // 2 - 1
        tokens = decoder.vocabulary.encode(f" {prompt.strip()}") if prompt.strip() else []
        if len(tokens) > most_tokens:
            found = f"The prompt has {len(tokens):,} tokens, and this model takes {most_tokens}."
            raise BadRequest(found, "Send only its end.", "prompt")
        if times_words and not decoder.alignment_heads:
            found = "This model cannot time words: its generation_config.json has no alignment_heads."
            raise BadRequest(found, "Ask for segments.", "timestamp_granularities")
        code = None if language.lower() in ("", "auto") else decoder.vocabulary.language_code(language)
        return Options(code, tokens, temperature, self._seed if seed is None else seed, times_words)

    async def transcribe(self, content: bytes, options: Options) -> Transcript:
        """`content` is an audio file. Cancelling this stops the work."""
        recording = await self._on(self._checking, lambda check: Recording.checked(content, check))

        def run(check: _Check) -> Transcript:
            with closing(recording.pieces()) as pieces, self._taking_turns(check) as decoder:
                return decoder.transcribe(pieces, recording.seconds, options)

        return await self._on(self._running, run)

    def run_worst_case(self) -> None:
        with self._taking_turns(lambda: None) as decoder:
            decoder.run_worst_case()

    async def _on(self, threads: ThreadPoolExecutor, work: Callable[[_Check], _Result]) -> _Result:
        """`work` is given a function that raises once its result is no longer wanted."""
        abandoned = threading.Event()

        def check() -> None:
            self.check_ready()
            if abandoned.is_set():
                raise NotReady("The request was cancelled.")

        check()
        try:
            return await asyncio.wrap_future(threads.submit(work, check))
        finally:
            abandoned.set()

    @contextmanager
    def _taking_turns(self, check: _Check) -> Iterator["Decoder"]:
        """At each of the network's pauses, any other model on the device may run a step."""
        import torch

        decoder, gpu = self.check_ready(), self._backend.gpu

        def pause() -> None:
            if gpu:
                gpu.wait()
            turn.close()
            check()
            turn.enter_context(turn_on(self.plan.device))

        decoder.network.pause = pause
        try:
            with ExitStack() as turn, self._backend.active(), torch.inference_mode():
                yield decoder
        except MemoryError as error:
            fix = "Its plan is only an estimate. Free some memory, or choose a smaller model."
            raise DoesNotFit(f"Memory ran out on {self.plan.device} ({first_line(error)}).", fix) from None
        finally:
            decoder.network.pause = lambda: None  # or it would keep the recording
