"""The paged cache, and how a token's heads are made ready and written to it.

A page of keys is `[channel, token]`, so one vector holds a channel of several tokens and scores need
no sum across lanes. A page of values is `[token, channel]`. So is a page of latent keys, which are also
values, and so long that a sum across lanes costs little.
"""

from dataclasses import dataclass

from ..layouts import PAGE_TOKENS
from .jit.tracer import Span, Tracer
from .jit.values import Pointer, Value
from .rowwise import normalise


@dataclass(frozen=True)
class Paged:
    """One layer's heads and KV cache, and the batch, as `AttentionLayer` and `Batch` describe them."""

    qkv: Pointer
    keys: Pointer
    values: Pointer  # the keys again, if they are latent
    positions: Pointer
    sequence_ids: Pointer
    page_table: Pointer
    table_width: Value
    pages: Value
    kv_heads: Value
    group: Value  # query heads for each KV head
    size: int
    latent: int

    @property
    def value_size(self) -> int:
        return self.latent or self.size

    def head(self, token: Value, index: Value) -> Pointer:
        heads = self.kv_heads * (self.group + (1 if self.latent else 2))
        return self.qkv + (token * heads + index) * self.size

    def page_start(self, kv_head: Value, owner: Value, position: Value) -> Value:
        page = self.page_table[owner * self.table_width + position // PAGE_TOKENS]
        return (kv_head * self.pages + page) * (PAGE_TOKENS * self.size)


def rope_and_cache(
    k: Tracer,
    token: Value,
    paged: Paged,
    rope_positions: Pointer,
    rope: Pointer,
    query_gains: Pointer | None,
    query_norm: Pointer | None,
    query_epsilon: Value,
    key_norm: Pointer | None,
    key_epsilon: Value,
    value_epsilon: Value | None,
    cached_heads: Value,
    *,
    rotary_dim: int,
) -> None:
    position, size, half = paged.positions[token], paged.size, rotary_dim // 2
    cosines, queries = rope + rope_positions[token] * rotary_dim, paged.kv_heads * paged.group

    def rotate(head: Pointer, norm: Pointer | None, epsilon: Value) -> None:
        channels = head + paged.latent

        def turn(span: Span) -> None:
            low, high = span.load(channels), span.load(channels + half)
            cos, sin = span.load(cosines), span.load(cosines + half)
            span.store(channels, low * cos - high * sin)
            span.store(channels + half, high * cos + low * sin)

        if norm is not None:
            normalise(k, head, norm, head, paged.value_size, epsilon)
        k.across(half, turn)

    with k.loop(0, queries) as head:
        query = paged.head(token, head)
        rotate(query, query_norm, query_epsilon)
        if query_gains is not None:
            gain = query_gains[rope_positions[token]]
            k.across(size, lambda span: span.store(query, span.load(query) * gain))
    slot, converted = position % PAGE_TOKENS, k.array(size, paged.keys.dtype)
    with k.loop(0, cached_heads) as head:
        key = paged.head(token, queries + head)
        value = key if paged.latent else key + paged.kv_heads * size
        rotate(key, key_norm, key_epsilon)
        if value_epsilon is not None:
            normalise(k, value, None, value, size, value_epsilon)
        start = paged.page_start(head, paged.sequence_ids[token], position)
        k.across(size, lambda span: span.store(paged.values + start + slot * size, span.load(value)))
        if not paged.latent:
            k.across(size, lambda span: span.store(converted, span.load(key)))
            with k.loop(0, size) as channel:
                (paged.keys + start + channel * PAGE_TOKENS + slot).copy_item(converted + channel)
