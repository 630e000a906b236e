"""A model run by transformers, one sequence at a time. Nothing here is allocated from the plan."""

import copy
import gc
import inspect
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ...kernels.interface import Resources, SamplerOutput, SamplingBatch, first_line
from ...kernels.layouts import MAX_TOP_LOGPROBS
from ...kernels.reference import ReferenceBackend
from ..checkpoint.schemes import Tensors
from ..checkpoint.sources.source import Folder
from ..errors import BadCheckpoint, DoesNotFit
from ..events import OnProgress, Progress, SampledToken
from ..models.model import Model
from ..planning.execution import cannot_speculate
from ..planning.plan import Plan
from ..scheduling.sequence import Chunk
from .sampler import SAMPLING_FIELDS, Sampler
from .step_io import sampled_token

# What models call their state, as an argument and as a result.
_STATE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_SCORED_ROWS = 32  # of logits at a time


class TransformersRunner:
    """It keeps the state of the last tokens that it ran, and passes over those that come again."""

    def __init__(self, model: Model, plan: Plan, on_progress: OnProgress) -> None:
        self._plan, self._on_progress, self._own_code = plan, on_progress, model.runs_own_code
        self._checkpoint = model.checkpoint
        resources = Resources(plan.threads, Path(), lambda _: None, plan.device, plan.decoder.device_uuid)
        self._backend = ReferenceBackend(resources)
        self._device = self._backend.gpu.device if self._backend.gpu else torch.device("cpu")
        self._model: Any = None
        self._state: Any = None
        self._tokens = array("i")  # those in the state
        self._takes_chunks = self._rewinds = False

    def load(self, folder: Folder, stored: Tensors) -> None:
        self._on_progress(Progress("Loading through transformers"))
        from transformers import AutoModelForCausalLM

        options = {"trust_remote_code": self._own_code, "use_safetensors": True, "output_loading_info": True}
        try:
            with quietly(), self._backend.active():
                model, report = AutoModelForCausalLM.from_pretrained(
                    folder.path, config=self._config(folder), dtype=self._plan.dtype, **options
                )
                if missing := sorted(report["missing_keys"]):  # transformers would make them up
                    raise LookupError(f"it lacks the tensor {missing[0]}")
                self._model = model.to(self._device)
                self._arguments = dict(inspect.signature(model.forward).parameters)
                self._learn_its_state()
        except MemoryError as error:
            fix = "Its plan is only an estimate. Free some memory, or choose a smaller model."
            raise DoesNotFit(f"Memory ran out on {self._plan.device} ({first_line(error)}).", fix) from None
        except Exception as error:
            raise BadCheckpoint(
                f"transformers could not run {self._plan.model} ({first_line(error)}).",
                "Check that its files are whole, and what packages its model card asks for.",
            ) from None
        folder.check_unchanged()
        if self._plan.capacity.draft_tokens and not self._rewinds:  # which its config did not show
            raise cannot_speculate(self._plan.model)

    def _config(self, folder: Folder) -> Any:
        """With `--hf-overrides`. None leaves transformers to read the file."""
        from transformers import CONFIG_MAPPING, AutoConfig

        if not self._checkpoint.overrides:
            return None
        values = copy.deepcopy(dict(self._checkpoint.config.values))
        if self._own_code:
            return type(AutoConfig.from_pretrained(folder.path, trust_remote_code=True)).from_dict(values)
        return CONFIG_MAPPING[values["model_type"]].from_dict(values)

    def _learn_its_state(self) -> None:
        self._advance(array("i", [0] * 2))
        # Recurrent layers may take a prompt only in one piece, and a window cannot be wound back.
        kinds = {type(layer).__name__ for layer in getattr(self._state, "layers", None) or [None]}
        self._takes_chunks = kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}
        self._rewinds = kinds == {"DynamicLayer"}
        try:
            for count in (5, 6):
                self._advance(array("i", [0] * count))
        except (RuntimeError, IndexError):  # only `generate` can drive its state, so it goes without
            self._arguments = {k: v for k, v in self._arguments.items() if k not in _STATE_NAMES}
            self._state, self._takes_chunks, self._rewinds = None, False, False

    def run(self, chunks: list[Chunk], samplers: list[Sampler]) -> list[SampledToken]:
        [chunk] = chunks
        tokens = chunk.sequence.tokens[: chunk.end] + array("i", chunk.drafts)
        with self._backend.active():
            scores = [*self._score(chunk)]
            if not samplers and self._takes_chunks and self._tokens[: len(tokens)] != tokens:
                self._advance(tokens)
            rows = self._advance(tokens, len(samplers)).split(1) if samplers else ()
            return [self._sample(*pair) for pair in zip(rows, samplers, strict=True)] + scores

    def close(self) -> None:
        self._model = self._state = None
        gc.collect()  # a model may refer to itself
        self._backend.close()

    def _score(self, chunk: Chunk) -> Iterator[SampledToken]:
        # A recurrent state goes on by one token at a time, or else starts again.
        recurrent = not self._takes_chunks and self._state is not None
        tokens, most = chunk.sequence.tokens, 1 if recurrent else _SCORED_ROWS
        for first in chunk.scored[::most]:
            end = min(chunk.scored.stop, first + most)
            rows = self._advance(tokens[:end], end - first).log_softmax(1).cpu()
            for token, row in zip(tokens[first + 1 : end + 1], rows, strict=True):
                logprobs, ids = row.topk(min(chunk.sequence.likeliest, MAX_TOP_LOGPROBS, len(row)))
                yield sampled_token([token, *ids.tolist()], [float(row[token]), *logprobs.tolist()])

    def _wind_back(self, tokens: "array[int]", rows: int) -> None:
        """To a state from which `tokens` can go on, by `rows` at least."""
        held = common = len(self._tokens)
        if held > len(tokens) - rows or tokens[:held] != self._tokens:
            pairs = enumerate(zip(self._tokens, tokens[:-rows], strict=False))
            common = next((at for at, (old, new) in pairs if old != new), min(held, len(tokens) - rows))
        if 0 < common < held and self._rewinds:
            self._state.crop(common - held)
        elif common < held or self._state is None or not (self._takes_chunks or len(tokens) == held + 1):
            self._state, common = None, 0
        del self._tokens[common:]

    def _advance(self, tokens: "array[int]", rows: int = 1) -> torch.Tensor:
        """The logits after each of the last `rows` of them."""
        self._wind_back(tokens, rows)
        logits = []
        step = self._plan.max_num_batched_tokens if self._takes_chunks else len(tokens)
        for start in range(len(self._tokens), len(tokens), step):
            ids = torch.tensor([tokens[start : start + step]], device=self._device)
            positions = torch.arange(start, start + ids.shape[1], device=self._device)
            kept = start + ids.shape[1] - max(start, len(tokens) - rows)
            offered = {"use_cache": True, "logits_to_keep": max(1, kept), "cache_position": positions}
            if self._state is not None:
                offered[next(name for name in _STATE_NAMES if name in self._arguments)] = self._state
            with torch.no_grad():
                result = self._model(ids, **{k: v for k, v in offered.items() if k in self._arguments})
            if any(name in self._arguments for name in _STATE_NAMES):
                self._state = next((result[name] for name in _STATE_NAMES if name in result), None)
            if kept > 0:
                logits.append(result["logits"][0, -kept:].float())
        self._tokens = tokens
        return torch.cat(logits)

    def _sample(self, logits: torch.Tensor, sampler: Sampler) -> SampledToken:
        numbers = {name: [getattr(sampler, name)] for name in SAMPLING_FIELDS}
        numbers |= {"edit_starts": [0, len(sampler.edits) // 3], "mask_starts": [0 if sampler.mask else -1]}
        edits = torch.tensor(sampler.edits, dtype=torch.float32).view(-1, 3)
        masks = torch.frombuffer(bytearray(sampler.mask or 4), dtype=torch.int32)
        rules = {name: torch.tensor(values) for name, values in numbers.items()}
        batch = SamplingBatch(**rules, edits=edits, masks=masks)
        logits, shape = logits.cpu(), (1, 1 + MAX_TOP_LOGPROBS)
        out = SamplerOutput(torch.zeros(shape, dtype=torch.int32), torch.zeros(shape))
        self._backend.sample(logits, batch, scratch=torch.empty_like(logits), out=out)
        return sampled_token(*(part[0, : 1 + sampler.top_count].tolist() for part in (out.ids, out.logprobs)))


@contextmanager
def quietly() -> Iterator[None]:
    """Its progress bars and reports would go to the terminal. They are the calling program's to set."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
