"""Every operation in plain torch, on any device: slow, easy to check, and the oracle for the other backends.

Its arithmetic is float32, except in a matmul that is given 16-bit inputs. It allocates, within the bound
that `ReferenceLayout` declares, so it works in tiles.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, silu, softplus

from .interface import (
    LEAST_TOTAL,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    AttentionLayer,
    Batch,
    DeltaNetLayer,
    Gating,
    HeadRotation,
    LayerNorm,
    Matrix,
    Norm,
    Routes,
    Routing,
    SamplerOutput,
    SamplingBatch,
    Ungated,
)
from .layouts import PAGE_TOKENS, REFERENCE_TILE_TOKENS, mask_words
from .quantising import weights_of
from .torch_backend import TorchBackend

_MOST_OUTPUTS = 1 << 20  # of one matmul


class ReferenceBackend(TorchBackend):
    def embed(self, ids: Tensor, table: Matrix, scale: float = 1.0, *, out: Tensor) -> None:
        out.copy_(weights_of(table, ids)).mul_(scale)

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, *, out: Tensor) -> None:
        if update is not None:
            residual.add_(update)
        out.copy_(_normalised(residual.float(), norm))

    def linear(self, x: Tensor, weight: Matrix, *, scratch: Tensor, out: Tensor) -> None:
        scratch, out = scratch.view(x.dtype), out[:, weight.first_output :][:, : weight.rows]
        x = x if weight.order is None else x[:, weight.order]
        alike = x.dtype == weight.data.dtype
        tile_rows = (_MOST_OUTPUTS // len(x) or 1) if alike else len(scratch) // weight.columns
        for first in range(0, weight.rows, tile_rows):
            tile = weights_of(weight, slice(first, first + tile_rows))
            if not alike:
                tile = scratch[: tile.numel()].view(tile.shape).copy_(tile)
            out[:, first : first + tile_rows] = x @ tile.T
        if weight.bias is not None:
            out.add_(weight.bias)

    def linear_by_head(self, x: Tensor, stack: Matrix, *, scratch: Tensor, out: Tensor) -> None:
        for head, part in enumerate(x.split(stack.columns, dim=1)):
            self.linear(part, stack.at(head), scratch=scratch, out=out[:, head * stack.rows :])

    def route(
        self,
        logits: Tensor,
        positions: Tensor,
        routing: Routing,
        gains: Tensor | None = None,
        *,
        out: Routes,
        offsets: Tensor | None = None,
    ) -> None:
        def best(scores: Tensor, count: int) -> Tensor:
            return scores.argsort(dim=1, descending=True, stable=True)[:, :count]

        shares = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
        runs = (logits if offsets is None else shares + offsets).view(len(logits), routing.groups, -1)
        ratings = runs.topk(min(1 + routing.sigmoid, runs.shape[2])).values.sum(-1)
        kept = torch.zeros_like(runs[..., 0], dtype=torch.bool)
        kept.scatter_(1, best(ratings, routing.kept_groups), True)
        experts = best(runs.where(kept[..., None], -torch.inf).flatten(1), out.experts.shape[1])
        weights = shares.gather(1, experts)
        total = weights.sum(1, keepdim=True) + LEAST_TOTAL * routing.sigmoid if routing.renormalise else 1
        out.weights.copy_(weights / total * routing.scale)
        if gains is not None:
            out.weights.mul_(gains[experts])
        flat = out.experts.copy_(experts.where(positions[:, None] >= 0, -1)).flatten()
        pairs = flat.argsort(stable=True)[int((flat < 0).sum()) :]
        out.pairs[: len(pairs)] = pairs
        out.starts[0] = 0
        out.starts[1:] = flat[pairs].bincount(minlength=logits.shape[1]).cumsum(0)

    def linear_by_expert(
        self, x: Tensor, stack: Matrix, routes: Routes, *, scratch: Tensor, out: Tensor
    ) -> None:
        for expert, (start, end) in enumerate(pairwise(routes.starts.tolist())):
            if start < end:
                pairs = routes.pairs[start:end]
                rows = out[pairs]
                self.linear(x[pairs // (len(out) // len(x))], stack.at(expert), scratch=scratch, out=rows)
                out[pairs] = rows

    def combine(self, x: Tensor, routes: Routes, shared: Tensor | None, *, out: Tensor) -> None:
        total = (x.view(*routes.weights.shape, -1) * routes.weights[..., None]).sum(1)
        out.copy_(total if shared is None else total + shared)

    def rope_and_cache(self, qkv: Tensor, layer: AttentionLayer, batch: Batch) -> None:
        query, key, value = _split(qkv, layer)
        cos, sin = layer.rope[batch.rope_positions].unsqueeze(1).chunk(2, dim=-1)
        for part, norm in ((query, layer.query_norm), (key, layer.key_norm))[: 2 - layer.shares_kv]:
            exact = part.to(torch.float32, copy=True)
            if norm:
                exact[..., : layer.value_dim] = _normalised(exact[..., : layer.value_dim], norm)
            rotary = exact[..., layer.kv_lora_rank : layer.kv_lora_rank + layer.rope.shape[1]]
            low, high = rotary.chunk(2, dim=-1)
            rotary.copy_(torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1))
            if part is query and layer.query_gains is not None:
                exact *= layer.query_gains[batch.rope_positions, None, None]
            part.copy_(exact)
        if layer.shares_kv:
            return
        if layer.value_epsilon is not None:
            value.copy_(_normalised(value.float(), Norm(1.0, layer.value_epsilon)))
        pages = batch.page_table[batch.sequence_ids, batch.positions // PAGE_TOKENS]
        slots = batch.positions % PAGE_TOKENS
        for cache, new in ((layer.keys, key), (layer.values, value)):
            if cache is not None:
                new = new.clamp(-448, 448) if cache.dtype.itemsize == 1 else new
                _bits(cache)[:, pages, slots] = _bits(new.transpose(0, 1).to(cache.dtype))

    def attend(
        self, qkv: Tensor, layer: AttentionLayer, batch: Batch, *, scratch: Tensor, out: Tensor
    ) -> None:
        query = _split(qkv, layer)[0]
        for sequence in range(int(batch.sequence_ids[-1]) + 1):
            span = slice(*batch.query_starts[sequence : sequence + 2].tolist())
            positions, pages = batch.positions[span], batch.page_table[sequence]
            horizons = positions if batch.horizons is None else batch.horizons[span]
            out[span] = _attention(query[span], positions, horizons, pages, layer)

    def gate(self, x: Tensor, activation: Activation = "silu", *, out: Tensor) -> None:
        gate, up = x.chunk(2, dim=-1)
        out.copy_(_activated(gate, activation).mul_(_gated_half(up, activation)))

    def modulate(self, x: Tensor, gates: Tensor, activation: Gating, first: int = 0, *, out: Tensor) -> None:
        out.copy_(_gated_half(x[:, first : first + out.shape[1]], activation) * _activated(gates, activation))

    def add(self, x: Tensor, update: Tensor | None, gain: Tensor | None = None, *, out: Tensor) -> None:
        out.copy_((x.float() + (0 if update is None else update)) * (1 if gain is None else gain))

    def cap(self, logits: Tensor, limit: float) -> None:
        logits.div_(limit).tanh_().mul_(limit)

    def convolve(self, x: Tensor, layer: DeltaNetLayer, batch: Batch, *, out: Tensor) -> None:
        for tokens, earlier, target in _sequences(batch, layer.conv_state):
            inputs, count = torch.cat((earlier, x[tokens].to(earlier.dtype))), tokens.stop - tokens.start
            target.copy_(inputs[count:])
            total = torch.zeros_like(x[tokens], dtype=torch.float32)
            for tap, weights in enumerate(layer.conv_weight, 1):
                total.addcmul_(inputs[tap : tap + count], weights)
            out[tokens] = silu(total, inplace=True)

    def recur(self, x: Tensor, rates: Tensor, layer: DeltaNetLayer, batch: Batch, *, out: Tensor) -> None:
        heads, key_dim, value_dim = layer.state.shape[1:]
        ratio = heads // layer.key_heads
        for tokens, state, target in _sequences(batch, layer.state):
            for token in range(tokens.start, tokens.stop):
                both = x[token, : -heads * value_dim].float().view(2, layer.key_heads, 1, key_dim)
                both = both * torch.rsqrt(both.square().sum(-1, keepdim=True) + 1e-6)
                query, key = both.repeat(1, ratio, 1, 1) if layer.tiled else both.repeat_interleave(ratio, 1)
                rate, push = rates[token].float().view(2, heads)
                state *= torch.exp(-layer.log_decay.exp() * softplus(push + layer.decay_bias))[:, None, None]
                error = x[token, -heads * value_dim :].view(heads, 1, value_dim) - key @ state
                state.addcmul_(key.mT, error * rate.sigmoid()[:, None, None])
                out[token] = (query @ state).flatten() * key_dim**-0.5
            target.copy_(state)

    def select(self, x: Tensor, rows: Tensor, *, out: Tensor) -> None:
        torch.index_select(x, 0, rows, out=out)

    def sample(self, logits: Tensor, batch: SamplingBatch, *, scratch: Tensor, out: SamplerOutput) -> None:
        for row, raw in enumerate(logits):
            logprobs = raw.log_softmax(0)
            count = int(batch.top_count[row])
            adjusted = _penalised_and_masked(scratch[row].copy_(raw), batch, row)
            out.ids[row, 0] = _sample_token(adjusted, batch, row)
            if count:
                out.ids[row, 1 : 1 + count] = raw.argsort(descending=True, stable=True)[:count]
            out.logprobs[row, : 1 + count] = logprobs[out.ids[row, : 1 + count]]

    def add_layer_norm(
        self, residual: Tensor, update: Tensor | None, norm: LayerNorm, *, post: bool, out: Tensor
    ) -> None:
        if update is not None:
            residual.add_(update)
        out.copy_(normalised := layer_norm(residual, norm.weight.shape, norm.weight, norm.bias, norm.epsilon))
        if post:
            residual.copy_(normalised)

    def activate(self, x: Tensor, activation: Ungated) -> None:
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        x.copy_(x.float().tanh() if activation == "tanh" else gelu(x.float(), approximate=approximate))

    def attend_both_ways(
        self, qkv: Tensor, heads: int, scale: float, sequence_ids: Tensor, starts: Tensor, *, out: Tensor
    ) -> None:
        for start, end in pairwise(starts[: int(sequence_ids[-1]) + 2].tolist()):
            query, key, value = qkv[start:end].float().view(end - start, 3, heads, -1).permute(1, 2, 0, 3)
            for first in range(0, end - start, tile := REFERENCE_TILE_TOKENS[0]):
                weights = (query[:, first : first + tile] @ key.mT).mul_(scale).softmax(-1)
                out[start:end][first : first + tile] = (weights @ value).transpose(0, 1).flatten(1)

    def pool(self, x: Tensor, spans: Tensor, *, out: Tensor) -> None:
        for row, (start, end) in enumerate(spans[: len(out)].tolist()):
            out[row] = x[start:end].float().mean(0)

    def rotate(self, qkv: Tensor, rotation: HeadRotation) -> None:
        query, key, value = qkv.view(len(qkv), 3, rotation.heads, -1).unbind(1)
        cos, sin = rotation.rope.view(len(qkv), 2, 1, -1, rotation.gap).unbind(1)
        for part, norm in ((query, rotation.query_norm), (key, rotation.key_norm)):
            exact = _normalised(part.float(), norm) if norm else part.float()
            low, high = exact.unflatten(-1, (-1, 2, rotation.gap)).unbind(-2)
            part.copy_(torch.stack((low * cos - high * sin, high * cos + low * sin), -2).flatten(2))
        if rotation.key_norm:
            value.copy_(_normalised(value.float(), Norm(1.0, rotation.key_norm.epsilon)))

    def clamp(self, x: Tensor, low: Tensor, high: Tensor, first: int, count: int, *, out: Tensor) -> None:
        out[:, first : first + count] = x[:, first : first + count].float().clamp(low, high)

    def standardise(self, x: Tensor, gain: float, shift: Tensor, scale: Tensor) -> None:
        x.mul_(gain).sub_(shift).mul_(scale)

    def splice(self, x: Tensor, rows: Tensor, *, out: Tensor) -> None:
        out.copy_(x[rows.clamp(min=0)].where(rows[:, None] >= 0, out))


def _normalised(x: Tensor, norm: Norm) -> Tensor:
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon)).mul_(norm.weight)


def _gated_half(x: Tensor, activation: Gating) -> Tensor:
    return x.float().clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT).add_(1) if activation == "clamped_swiglu" else x


def _activated(x: Tensor, activation: Gating) -> Tensor:
    if activation == "clamped_swiglu":
        x = x.float().clamp(max=SWIGLU_LIMIT)
        return (SWIGLU_ALPHA * x).sigmoid_().mul_(x)
    if activation == "gelu_tanh":
        return gelu(x.float(), approximate="tanh")
    return silu(x.float()) if activation == "silu" else x.float().sigmoid()


def _sequences(batch: Batch, slots: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each sequence that has tokens: their slice, a copy of its state, and the slot for its new state."""
    assert batch.slots is not None
    spans = pairwise(batch.query_starts.tolist())
    for (start, end), (source, target) in zip(spans, batch.slots.tolist(), strict=True):
        if start < end and max(source, target) >= 0:
            earlier = slots[source].clone() if source >= 0 else torch.zeros_like(slots[0])
            yield slice(start, end), earlier, slots[target] if target >= 0 else torch.empty_like(earlier)


def _split(qkv: Tensor, layer: AttentionLayer) -> tuple[Tensor, ...]:
    counts = [layer.query_heads, layer.kv_heads, 0 if layer.kv_lora_rank else layer.kv_heads]
    return torch.split(qkv.view(len(qkv), -1, layer.head_dim), counts, dim=1)


def _bits(cache: Tensor) -> Tensor:
    """Not every device can index fp8."""
    return cache.view(torch.uint8) if cache.dtype.itemsize == 1 else cache


def _attention(
    query: Tensor, positions: Tensor, horizons: Tensor, pages: Tensor, layer: AttentionLayer
) -> Tensor:
    """Online softmax over one sequence's context: a tile at a time, rescaling as the largest score grows."""
    query = query.view(len(query), layer.kv_heads, -1, layer.head_dim).float() * layer.scale
    end = int(horizons[-1]) + 1
    window = layer.sliding_window or end
    top = query.new_full((*query.shape[:-1], 1), torch.finfo(torch.float32).min)
    total, mixed = torch.zeros_like(top), torch.zeros_like(query[..., : layer.value_dim])
    if layer.sinks is not None:
        top.copy_(layer.sinks.view(layer.kv_heads, -1, 1))
        total += 1
    least, most = REFERENCE_TILE_TOKENS
    tile = max(least, most // len(query))
    for first in range(max(0, int(positions[0]) - window + 1), end, tile):
        seen = torch.arange(first, min(end, first + tile), device=query.device)
        where = (slice(None), pages[seen // PAGE_TOKENS], seen % PAGE_TOKENS)
        keys = _bits(layer.keys)[where].view(layer.keys.dtype).float()
        values = keys if layer.values is None else _bits(layer.values)[where].view(layer.keys.dtype).float()
        scores = torch.einsum("thgd,hsd->thgs", query, keys)
        hidden = (seen > horizons[:, None]) | (seen <= positions[:, None] - window)
        scores.masked_fill_(hidden[:, None, None], -torch.inf)
        previous, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
        weights, rescale = scores.sub_(top).exp_(), (previous - top).exp()
        total = total * rescale + weights.sum(-1, keepdim=True)
        mixed = mixed * rescale + torch.einsum("thgs,hsd->thgd", weights, values[..., : layer.value_dim])
    return (mixed / total).flatten(1)


def _penalised_and_masked(logits: Tensor, batch: SamplingBatch, row: int) -> Tensor:
    ids, penalties, offsets = batch.edits[slice(*batch.edit_starts[row : row + 2].tolist())].unbind(1)
    listed = logits[ids.long()]
    logits[ids.long()] = torch.where(listed > 0, listed / penalties, listed * penalties) + offsets
    if (start := int(batch.mask_starts[row])) >= 0:
        words = batch.masks[start : start + mask_words(len(logits))]
        bits = words[:, None] >> torch.arange(32, dtype=words.dtype, device=words.device) & 1
        logits.masked_fill_(bits.flatten()[: len(logits)] == 0, -torch.inf)
    return logits


def _sample_token(logits: Tensor, batch: SamplingBatch, row: int) -> Tensor:
    if batch.temperature[row] == 0:
        return logits.argmax()
    weights = ((logits - logits.max()) / batch.temperature[row]).exp().double()
    ranked = weights.sort(descending=True).values
    if batch.top_k[row] > 0:
        ranked = ranked[: int((ranked >= ranked[int(batch.top_k[row]) - 1]).sum()) or None]
    mass = ranked.cumsum(0)
    nucleus = ranked[int((mass < batch.top_p[row] * mass[-1]).sum())]
    mass = weights.where((weights >= nucleus) & (weights >= batch.min_p[row]), 0).cumsum(0)
    # NaN logits leave no mass at all.
    return torch.clamp((mass <= batch.uniform[row] * mass[-1]).sum(), max=len(mass) - 1)
