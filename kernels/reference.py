"""Every operation in plain torch, on any device: slow, easy to check, and the oracle for the other back ends.

Its arithmetic is float32, except in a matmul that is given 16-bit inputs. It allocates, within the bound
that `ReferenceLayout` declares, so it works in tiles.
"""

import torch
from torch import Tensor

from .interface import Batch, Draws, Heads, Matrix, Norm, Picks
from .layouts import PAGE_TOKENS, REFERENCE_TILE_TOKENS
from .torch_backend import TorchBackend

_MOST_OUTPUTS = 1 << 20  # of one matmul


class ReferenceBackend(TorchBackend):
    def embed(self, ids: Tensor, table: Matrix, *, out: Tensor) -> None:
        out.copy_(table.data.index_select(0, ids))

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, *, out: Tensor) -> None:
        if update is not None:
            residual.add_(update)
        out.copy_(_normalised(residual, norm))

    def linear(self, x: Tensor, weight: Matrix, *, scratch: Tensor, out: Tensor) -> None:
        scratch = scratch.view(x.dtype)
        alike = x.dtype == weight.data.dtype
        tile_rows = (_MOST_OUTPUTS // len(x) or 1) if alike else len(scratch) // weight.columns
        for first in range(0, weight.rows, tile_rows):
            tile = weight.data[first : first + tile_rows]
            if not alike:
                tile = scratch[: tile.numel()].view_as(tile).copy_(tile)
            out[:, first : first + tile_rows] = x @ tile.T
        if weight.bias is not None:
            out.add_(weight.bias)

    def rotate_and_cache(self, qkv: Tensor, heads: Heads, batch: Batch) -> None:
        query, key, value = _split(qkv, heads)
        cos, sin = heads.rotary[batch.positions].unsqueeze(1).chunk(2, dim=-1)
        for part, norm in ((query, heads.query_norm), (key, heads.key_norm)):
            low, high = (_normalised(part.float(), norm) if norm else part).chunk(2, dim=-1)
            part.copy_(torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1))
        pages = batch.page_table[batch.owners, batch.positions // PAGE_TOKENS]
        slots = batch.positions % PAGE_TOKENS
        heads.keys[:, pages, slots] = key.transpose(0, 1).to(heads.keys.dtype)
        heads.values[:, pages, slots] = value.transpose(0, 1).to(heads.values.dtype)

    def attend(self, qkv: Tensor, heads: Heads, batch: Batch, *, scratch: Tensor, out: Tensor) -> None:
        query = _split(qkv, heads)[0]
        for owner in range(int(batch.owners[-1]) + 1):
            span = slice(*batch.starts[owner : owner + 2].tolist())
            out[span] = _attention(query[span], batch.positions[span], batch.page_table[owner], heads)

    def gate(self, x: Tensor, *, out: Tensor) -> None:
        gate, up = x.chunk(2, dim=-1)
        out.copy_(torch.nn.functional.silu(gate.float()).mul_(up))

    def select(self, x: Tensor, rows: Tensor, *, out: Tensor) -> None:
        torch.index_select(x, 0, rows, out=out)

    def sample(self, logits: Tensor, draws: Draws, *, scratch: Tensor, out: Picks) -> None:
        for row, raw in enumerate(logits):
            logprobs = raw.log_softmax(0)
            count = int(draws.top_count[row])
            out.ids[row, 0] = _draw(_edited(scratch[row].copy_(raw), draws, row), draws, row)
            if count:
                out.ids[row, 1 : 1 + count] = raw.argsort(descending=True, stable=True)[:count]
            out.logprobs[row, : 1 + count] = logprobs[out.ids[row, : 1 + count]]


def _normalised(x: Tensor, norm: Norm) -> Tensor:
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon)).mul_(norm.weight)


def _split(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    return torch.split(qkv.view(len(qkv), -1, heads.size), [heads.queries, heads.kv, heads.kv], dim=1)


def _attention(query: Tensor, positions: Tensor, pages: Tensor, heads: Heads) -> Tensor:
    """Softmax over one sequence's context a tile at a time, rescaling as the largest score grows."""
    query = query.view(len(query), heads.kv, -1, heads.size).float() * heads.scale
    end = int(positions[-1]) + 1
    window = heads.window or end
    top = query.new_full((*query.shape[:-1], 1), torch.finfo(torch.float32).min)
    total, mixed = torch.zeros_like(top), torch.zeros_like(query)
    least, most = REFERENCE_TILE_TOKENS
    tile = max(least, most // len(query))
    for first in range(max(0, int(positions[0]) - window + 1), end, tile):
        seen = torch.arange(first, min(end, first + tile), device=query.device)
        where = (slice(None), pages[seen // PAGE_TOKENS], seen % PAGE_TOKENS)
        scores = torch.einsum("thgd,hsd->thgs", query, heads.keys[where].float())
        distance = (positions[:, None] - seen)[:, None, None]
        scores.masked_fill_((distance < 0) | (distance >= window), -torch.inf)
        previous, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
        weights, fade = scores.sub_(top).exp_(), (previous - top).exp()
        total = total * fade + weights.sum(-1, keepdim=True)
        mixed = mixed * fade + torch.einsum("thgs,hsd->thgd", weights, heads.values[where].float())
    return (mixed / total).flatten(1)


def _edited(logits: Tensor, draws: Draws, row: int) -> Tensor:
    ids, penalties, offsets = draws.edits[slice(*draws.edit_starts[row : row + 2].tolist())].unbind(1)
    listed = logits[ids.long()]
    logits[ids.long()] = torch.where(listed > 0, listed / penalties, listed * penalties) + offsets
    return logits


def _draw(logits: Tensor, draws: Draws, row: int) -> Tensor:
    if draws.temperature[row] == 0:
        return logits.argmax()
    weights = ((logits - logits.max()) / draws.temperature[row]).exp().double()
    ranked = weights.sort(descending=True).values
    if draws.top_k[row] > 0:
        ranked = ranked[: int((ranked >= ranked[int(draws.top_k[row]) - 1]).sum()) or None]
    mass = ranked.cumsum(0)
    nucleus = ranked[int((mass < draws.top_p[row] * mass[-1]).sum())]
    mass = weights.where((weights >= nucleus) & (weights >= draws.min_p[row]), 0).cumsum(0)
    # NaN logits leave no mass at all.
    return torch.clamp((mass <= draws.uniform[row] * mass[-1]).sum(), max=len(mass) - 1)
