"""Each operation on the card against the reference on the CPU, with small and awkward inputs."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import fields, is_dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..interface import Batch, Draws, Heads, Matrix, Norm, Picks, Resources, Unavailable
from ..layouts import MAX_TOP_LOGPROBS, PAGE_TOKENS, Work
from ..reference import ReferenceBackend
from ..registry import open_backend
from ..trial import REPORT, HeadShape, Trial, answer
from .layout import CudaLayout

# As a share of the largest value in a row: two roundings of a 16-bit type.
_TOLERANCES = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 2e-5}

# (sequence, start, end) spans, tokens of padding, and the window. The first is too long to be split, and
# the rest read what it cached: a mixed batch, decoding, a lone stream, and a small prompt as it is captured.
_STEPS = [
    ([(0, 0, 230), (1, 0, 1), (2, 0, 33)], 0, None),
    ([(2, 33, 34), (0, 230, 249), (1, 1, 6)], 0, 100),
    ([(1, 6, 7), (0, 249, 250), (2, 34, 35)], 1, 37),
    ([(0, 250, 251)], 0, None),
    ([(2, 35, 38)], 1, None),
]
_SEQUENCES, _LONGEST = 4, 256


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if is_dataclass(value):
        return type(value)(*(_mapped(getattr(value, f.name), change) for f in fields(value)))  # type: ignore[misc]
    return change(value) if isinstance(value, Tensor) else value


def _poison(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.full(shape, torch.nan, dtype=dtype)


def _error(found: Tensor, expected: Tensor) -> float:
    """Infinite if ids differ, or if NaN is anywhere but where it was left."""
    if not expected.is_floating_point():
        return 0.0 if torch.equal(found, expected) else torch.inf
    if not torch.equal(found.isnan(), expected.isnan()):
        return torch.inf
    found, expected = found.float().nan_to_num(), expected.float().nan_to_num()
    return float(((found - expected).abs() / expected.abs().amax(-1, keepdim=True).clamp(min=1e-3)).max())


class Checks:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._dtype, self._cache_dtype = getattr(torch, trial.dtype), getattr(torch, trial.cache_dtype)
        self._generator = torch.Generator().manual_seed(0)
        resources = Resources(min(4, torch.get_num_threads()), Path(), lambda _: None)
        self._reference = ReferenceBackend(resources)
        self._backend: Any = open_backend("cuda", replace(resources, device=trial.device, uuid=trial.uuid))
        self.close = self._backend.close
        self.worst: dict[str, float] = {}  # by operation, as a share of its tolerance

    def _random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(dtype or self._dtype)

    def _compare(
        self, operation: str, tolerance: float, oracle: Callable[[], object] | None = None, **arguments: Any
    ) -> None:
        """Every tensor is compared afterwards, so a stray write shows. The oracle writes to `arguments`."""
        backend, twins = self._backend, dict[int, tuple[Tensor, Tensor, Tensor]]()

        def upload(tensor: Tensor) -> Tensor:
            return twins.setdefault(id(tensor), (tensor, tensor.clone(), tensor.to(backend.card.device)))[2]

        def call() -> None:
            getattr(backend, operation)(**moved)

        def error() -> float:
            with backend.card.active():
                kept = (twin for twin in twins.values() if twin[0] is not arguments.get("scratch"))
                return max(_error(found.cpu(), expected) for expected, _, found in kept)

        with backend.card.active():
            moved = {name: _mapped(value, upload) for name, value in arguments.items()}
        oracle() if oracle else getattr(self._reference, operation)(**arguments)
        backend.replay(call)
        if (found := error()) > tolerance:
            how_far = f" by {found:.2g} of a row's largest value" * (found < torch.inf)
            raise Unavailable(f"The {operation} kernel differs from the reference{how_far}.", REPORT)
        self.worst[operation] = max(self.worst.get(operation, 0), found / tolerance)
        if self._trial.graphs:
            graph = backend.capture(call)
            for _, before, moved_tensor in twins.values():
                backend.copy(before, out=moved_tensor)
            backend.replay(graph)
            if error() > tolerance:
                cause = f"The {operation} kernel gives another answer in a CUDA graph."
                raise Unavailable(cause, "--enforce-eager skips the attempt.", "graphs")

    def rows(self) -> None:
        width, dtype, tolerance = self._trial.width, self._dtype, _TOLERANCES[self._dtype]
        table, rows = self._random(7, width), torch.tensor([6, 0, 3, 3], dtype=torch.int32)
        self._compare("embed", 1e-9, ids=rows, table=Matrix(table, 7, width), out=_poison(4, width))
        self._compare("select", 1e-9, x=table, rows=rows, out=_poison(4, width, dtype=dtype))
        norm, update = Norm(self._random(width), 1e-2), self._random(3, width)
        for added, out in ((None, _poison(3, width, dtype=dtype)), (update, update)):
            residual = self._random(3, width, dtype=torch.float32)
            self._compare("add_norm", tolerance, residual=residual, update=added, norm=norm, out=out)
        for half in self._trial.gate_widths:
            self._compare(
                "gate", tolerance, x=self._random(3, 2 * half) * 8, out=_poison(3, half, dtype=dtype)
            )

    def linear(self) -> None:
        weight, scratch = self._random(72, 256), torch.zeros(1 << 20, dtype=torch.uint8)
        # cuBLAS may round partial sums, or be told to use TF32.
        tolerance = 2 * max(_TOLERANCES[self._dtype], _TOLERANCES[torch.float16])
        for rows, bias, dtype in (
            (1, None, self._dtype),
            (5, self._random(72), self._dtype),
            (3, None, None),
        ):
            x, out = self._random(rows, 256), _poison(rows, 72, dtype=dtype or torch.float32)
            matrix = Matrix(weight, 72, 256, bias)
            exact = partial(self._reference.linear, x.float(), matrix, scratch=scratch, out=out)
            self._compare("linear", tolerance, exact, x=x, weight=matrix, scratch=scratch, out=out)

    def attention(self, shape: HeadShape) -> None:
        pages = _SEQUENCES * _LONGEST // PAGE_TOKENS
        table = torch.randperm(pages, generator=self._generator).view(_SEQUENCES, -1).int()
        angles = self._random(_LONGEST, shape.size // 2, dtype=torch.float32)
        keys, values = (
            _poison(shape.kv, pages, PAGE_TOKENS, shape.size, dtype=self._cache_dtype) for _ in range(2)
        )
        sharp = 2 * shape.size**-0.5  # so that a key too many or too few shows
        rotary = torch.cat((angles.cos(), angles.sin()), 1)
        heads = Heads(shape.queries, shape.kv, shape.size, sharp, None, rotary, keys, values)
        if shape.normalised:
            query_norm, key_norm = (Norm(1 + self._random(shape.size) / 4, e) for e in (1e-6, 0.1))
            heads = replace(heads, query_norm=query_norm, key_norm=key_norm)
        for spans, padding, window in _STEPS:
            self._attention_step(replace(heads, window=window), table, spans, padding)

    def _attention_step(
        self, heads: Heads, table: Tensor, spans: list[tuple[int, int, int]], padding: int
    ) -> None:
        tokens = [(owner, at) for owner, (_, start, end) in enumerate(spans) for at in range(start, end)]
        owners, positions = torch.tensor(tokens + [(0, -1)] * padding, dtype=torch.int32).T.contiguous()
        ends = [*accumulate(end - start for _, start, end in spans)]
        starts = torch.tensor([0, *ends] + ends[-1:] * (_SEQUENCES - len(spans)), dtype=torch.int32)
        batch = Batch(positions.clone(), owners.clone(), starts, table[[span[0] for span in spans]])
        real = slice(len(tokens))  # the reference is never given padding
        unpadded = replace(batch, positions=positions[real], owners=owners[real])

        qkv = self._random(len(positions), (heads.queries + 2 * heads.kv) * heads.size)
        out = _poison(len(qkv), heads.queries * heads.size, dtype=self._dtype)
        work = Work(1, 1, 1, heads.queries, heads.size, 1, 1)
        scratch = torch.full((CudaLayout().scratch_bytes(work),), 255, dtype=torch.uint8)
        tolerance = max(_TOLERANCES[self._dtype], _TOLERANCES[self._cache_dtype])
        rotate = partial(self._reference.rotate_and_cache, qkv[real], heads, unpadded)
        if len(qkv) > _LONGEST:  # it takes each token by itself, so a long step shows nothing more
            rotate()
        else:
            self._compare("rotate_and_cache", tolerance, rotate, qkv=qkv, heads=heads, batch=batch)
        attend = partial(self._reference.attend, qkv[real], heads, unpadded, scratch=scratch, out=out[real])
        self._compare(
            "attend", tolerance, attend, qkv=qkv, heads=heads, batch=batch, scratch=scratch, out=out
        )

    def sampling(self) -> None:
        """A few tokens hold nearly all the mass, so that rounding cannot move a draw to a neighbour."""
        width = self._trial.vocabulary
        rules = [  # temperature, top-k, top-p, min-p, logprobs, edits
            (0.0, 0, 1.0, 0.0, 0, 0),
            (0.0, 0, 1.0, 0.0, MAX_TOP_LOGPROBS, 30),
            (1.0, 0, 1.0, 0.0, 1, 0),
            (0.7, 9, 1.0, 0.0, 0, 0),
            (2.0, 0, 0.6, 0.0, 0, 5),
            (1.5, 25, 0.9, 0.2, 0, 30),
        ]
        rows = len(rules)
        logits, edits = self._random(rows, width, dtype=torch.float32) - 60, []
        for row, rule in enumerate(rules):
            likely = torch.randperm(width, generator=self._generator)[:40]
            logits[row, likely] = (
                self._random(len(likely), dtype=torch.float32) * 4
            ).round() / 4  # with ties
            changes = self._random(2, len(likely), dtype=torch.float32)
            edits.append(torch.stack((likely, changes[0].abs() + 0.5, changes[1]), 1)[: rule[5]])
        temperature, top_k, top_p, min_p, top_count, _ = map(torch.tensor, zip(*rules, strict=True))
        draws = Draws(
            *(temperature, top_k.int(), top_p, min_p, torch.rand(rows, generator=self._generator)),
            top_count=top_count.int().clamp(max=width),
            edit_starts=torch.tensor([0, *accumulate(map(len, edits))], dtype=torch.int32),
            edits=torch.cat(edits),
        )
        self.sample(logits, draws)

    def sample(self, logits: Tensor, draws: Draws) -> None:
        shape = (len(logits), 1 + MAX_TOP_LOGPROBS)
        out = Picks(torch.full(shape, -1, dtype=torch.int32), _poison(*shape))
        self._compare("sample", 1e-4, logits=logits, draws=draws, scratch=_poison(*logits.shape), out=out)


def check(trial: Trial) -> dict[str, float]:
    with closing(Checks(trial)) as checks:
        checks.rows()
        checks.linear()
        for shape in trial.heads:
            checks.attention(shape)
        checks.sampling()
        return checks.worst


if __name__ == "__main__":
    answer(check)
