"""Whisper's network in transformers: its weights, its encoder, and a step of its decoder."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

from ...kernels.torch_backend import torch_dtype
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.formats.interface import FLOAT_TYPES, StoredTensor
from ..checkpoint.sources.source import Folder
from ..events import OnProgress, Progress
from .audio import SAMPLING_RATE

_PIECE_NUMBERS = 1 << 20


class Network:
    """`pause` is called between short pieces of work. It may wait, or raise."""

    def __init__(self, checkpoint: Checkpoint, dtype: str, device: torch.device) -> None:
        config = WhisperConfig.from_dict(dict(checkpoint.config.values))
        with torch.device("meta"):
            self._whole = WhisperForConditionalGeneration(config).to(torch_dtype(dtype)).eval()
        self._whole.requires_grad_(False)
        self._device, self._dtype, self._model = device, torch_dtype(dtype), self._whole.model
        self._extractor = WhisperFeatureExtractor(feature_size=config.num_mel_bins)
        arguments = inspect.signature(self._model.decoder.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"  # which is the older
        self.pause: Callable[[], None] = lambda: None
        for layer in self._model.encoder.layers:
            for module in (layer.self_attn, layer.fc1, layer.fc2):
                module.register_forward_pre_hook(lambda *_: self.pause())
        for layer in self._model.decoder.layers:  # which runs once a window
            layer.encoder_attn.k_proj.register_forward_pre_hook(lambda *_: self.pause())

    def load(self, folder: Folder, checkpoint: Checkpoint, on_progress: OnProgress) -> None:
        """A piece at a time. `from_pretrained` would hold the whole file beside the converted weights."""
        tied = self._whole.config.tie_word_embeddings
        wanted = {
            name: each for name, each in self._whole.state_dict().items() if not (tied and "proj_out" in name)
        }
        state, done, total = {}, 0, sum(checkpoint.shard_bytes.values())
        for name, empty in wanted.items():
            stored = checkpoint.tensors.get(name)
            if not stored or tuple(stored.shape) != tuple(empty.shape):
                raise LookupError(f"it lacks a tensor {name} of the shape {list(empty.shape)}")
            state[name] = self._read(folder, stored)
            on_progress(Progress("Loading weights", done := done + stored.size_bytes, total))
        state.setdefault("proj_out.weight", state["model.decoder.embed_tokens.weight"])
        self._whole.load_state_dict(state, assign=True)

    def _read(self, folder: Folder, stored: StoredTensor) -> Tensor:
        tensor = torch.empty(stored.shape, dtype=self._dtype, device=self._device)
        with folder.open(stored.file) as stream:
            stream.seek(stored.offset)
            for piece in tensor.view(-1).split(_PIECE_NUMBERS):
                raw = torch.empty(len(piece), dtype=torch_dtype(FLOAT_TYPES[stored.dtype]))
                if stream.readinto(raw.view(torch.uint8).numpy().data) < raw.nbytes:
                    raise LookupError(f"{stored.file} is cut short")
                piece.copy_(raw)
        return tensor

    def encode(self, samples: Tensor) -> Tensor:
        """Of up to 30 seconds."""
        self.pause()
        features = self._extractor(samples.numpy(), sampling_rate=SAMPLING_RATE, return_tensors="pt")
        encoded: Tensor = self._model.encoder(features.input_features.to(self._device, self._dtype))[0]
        return encoded

    def step(
        self, encoded: Tensor, tokens: Sequence[int], cache: Any, rows: Sequence[int] = (-1,)
    ) -> tuple[Tensor, Any]:
        """The logits after those `rows` of the tokens, on the CPU, and the KV cache with the tokens added."""
        self.pause()
        ids = torch.tensor([tokens], device=self._device)
        output = self._model.decoder(
            ids, encoder_hidden_states=encoded, use_cache=True, **{self._cache_name: cache}
        )
        return self._whole.proj_out(output[0][0, list(rows)]).float().cpu(), output[1]

    def visit_cross_attention(
        self,
        encoded: Tensor,
        tokens: Sequence[int],
        heads: Sequence[Sequence[int]],
        visit: Callable[[Tensor], None],
    ) -> None:
        """Gives `visit` the scores, `[tokens, positions]`, of each (layer, head)."""

        def hook(module: Any, arguments: tuple[Tensor, ...]) -> None:
            if chosen := [head for layer, head in heads if layer == module.layer_idx]:
                inputs = (module.q_proj(arguments[0][0]), module.k_proj(encoded[0]))
                queries, keys = (each.unflatten(1, (module.num_heads, -1)) for each in inputs)
                for head in chosen:
                    self.pause()
                    visit((queries[:, head].float() @ keys[:, head].float().T * module.scaling).cpu())

        with self._hooked(hook):
            ids = torch.tensor([tokens], device=self._device)
            self._model.decoder(ids, encoder_hidden_states=encoded, use_cache=False)

    @contextmanager
    def _hooked(self, hook: Callable[..., None]) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in self._model.decoder.layers:
                hooks.enter_context(layer.encoder_attn.register_forward_pre_hook(hook))
            yield
