"""The paged KV cache, and the kernel that applies QK norm and RoPE to a token's heads and writes them to it.

A page of keys is `[channel, token]`, so one vector holds a channel of several tokens and scores need
no sum across lanes. A page of values is `[token, channel]`. So is a page of MLA's keys, which are also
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
    values: Pointer  # with MLA, the keys again
    positions: Pointer
    sequence_ids: Pointer
    page_table: Pointer
    table_width: Value
    pages: Value
    kv_heads: Value
    group: Value  # query heads for each KV head
    head_dim: int
    kv_lora_rank: int  # 0 without MLA

    @property
    def value_dim(self) -> int:
        return self.kv_lora_rank or self.head_dim

    def head(self, token: Value, index: Value) -> Pointer:
        heads = self.kv_heads * (self.group + (1 if self.kv_lora_rank else 2))
        return self.qkv + (token * heads + index) * self.head_dim

    def page_start(self, kv_head: Value, sequence: Value, position: Value) -> Value:
        page = self.page_table[sequence * self.table_width + position // PAGE_TOKENS]
        return (kv_head * self.pages + page) * (PAGE_TOKENS * self.head_dim)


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
    position, head_dim, half = paged.positions[token], paged.head_dim, rotary_dim // 2
    cosines, queries = rope + rope_positions[token] * rotary_dim, paged.kv_heads * paged.group

    def rotate(head: Pointer, norm: Pointer | None, epsilon: Value) -> None:
        channels = head + paged.kv_lora_rank

        def rotate_pairs(span: Span) -> None:
            low, high = span.load(channels), span.load(channels + half)
            cos, sin = span.load(cosines), span.load(cosines + half)
            span.store(channels, low * cos - high * sin)
            span.store(channels + half, high * cos + low * sin)

        if norm is not None:
            normalise(k, head, norm, head, paged.value_dim, epsilon)
        k.across(half, rotate_pairs)

    with k.loop(0, queries) as head:
        query = paged.head(token, head)
        rotate(query, query_norm, query_epsilon)
        if query_gains is not None:
            gain = query_gains[rope_positions[token]]
            k.across(head_dim, lambda span: span.store(query, span.load(query) * gain))
    slot, converted = position % PAGE_TOKENS, k.array(head_dim, paged.keys.dtype)
    with k.loop(0, cached_heads) as head:
        key = paged.head(token, queries + head)
        value = key if paged.kv_lora_rank else key + paged.kv_heads * head_dim
        rotate(key, key_norm, key_epsilon)
        if value_epsilon is not None:
            normalise(k, value, None, value, head_dim, value_epsilon)
        start = paged.page_start(head, paged.sequence_ids[token], position)
        k.across(head_dim, lambda span: span.store(paged.values + start + slot * head_dim, span.load(value)))
        if not paged.kv_lora_rank:
            k.across(head_dim, lambda span: span.store(converted, span.load(key)))
            with k.loop(0, head_dim) as channel:
                (paged.keys + start + channel * PAGE_TOKENS + slot).copy_item(converted + channel)
