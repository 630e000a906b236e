"""A chat with pictures as tokens. The template writes a placeholder for each, which is then expanded."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ...errors import BadRequest
from ...models.vision.spec import Family, Tower
from ...models.vision.tiling import Tiling
from ...scheduling.sequence import Picture
from ..chat.conversation import CheckedChat, ThinkingStage
from ..tokenizer.hugging_face import HuggingFaceTokenizer
from .parts import MARK
from .scaling import Scaler


class _Style(NamedTuple):
    placeholder: str  # as the family's own template writes it
    expanded: str  # with a MARK for the tile's tokens
    filler: str = ""  # the token whose id stands in their places. By default it is 0, as Gemma 4 needs


_STYLES: dict[Family, _Style] = {
    "qwen3_5": _Style(
        "<|vision_start|><|image_pad|><|vision_end|>",
        f"<|vision_start|>{MARK}<|vision_end|>",
        "<|image_pad|>",
    ),
    "gemma3": _Style("<start_of_image>", f"\n\n<start_of_image>{MARK}<end_of_image>\n\n"),
    "gemma4": _Style("<|image|>", f"<|image>{MARK}<image|>"),
    "smolvlm": _Style(
        "<image>", f"<fake_token_around_image><global-img>{MARK}<fake_token_around_image>", "<image>"
    ),
}


class PicturePrompts:
    def __init__(self, tower: Tower, tokenizer: HuggingFaceTokenizer) -> None:
        self._style, self._tokenizer, self._scaler = _STYLES[tower.family], tokenizer, Scaler(tower)
        self._filler = tokenizer.control_ids.get(self._style.filler, 0)

    def encode(
        self, conversation: CheckedChat, admit: Callable[[str], None], count: Callable[[int], None]
    ) -> tuple[list[int], ThinkingStage, tuple[Picture, ...]]:
        """`admit` sees the text, and `count` the pictures' tokens so far. Each raises if that is too much."""
        (first, *rest), stage = self._around_pictures(conversation, admit)
        text, found, tokens = first, list[tuple[Picture, Tiling]](), 0
        for given, after in zip(conversation.pictures, rest, strict=True):
            picture, tiling = self._scaler.checked(given)
            found.append((picture, tiling))
            count(tokens := tokens + picture.tile_tokens * tiling.tiles)
            text += self._expanded(tiling) + after
        pieces = (self._tokenizer.encode(piece, add_special_tokens=False) for piece in text.split(MARK))
        ids, pictures = next(pieces), []
        for picture, tiling in found:
            starts = []
            for _ in range(tiling.tiles):
                starts.append(len(ids))
                ids += [self._filler] * picture.tile_tokens + next(pieces)
            pictures.append(replace(picture, starts=tuple(starts)))
        return ids, stage, tuple(pictures)

    def _around_pictures(
        self, conversation: CheckedChat, admit: Callable[[str], None]
    ) -> tuple[list[str], ThinkingStage]:
        """A template that knows no picture parts gets the placeholders in its messages' text."""
        placeholder = self._style.placeholder
        for as_parts in (True, False):
            try:
                text, stage = self._tokenizer.chat_text(
                    replace(conversation, placeholder=placeholder, as_parts=as_parts)
                )
            except BadRequest:
                if as_parts:
                    continue
                raise
            if text.count(placeholder) == len(conversation.pictures):
                admit(text)
                return text.replace(MARK, "\ufffd").split(placeholder), stage
        fix = "Put the pictures in the user's messages, or give another --chat-template."
        raise BadRequest("The model's chat template leaves a picture out.", fix, "messages")

    def _expanded(self, tiling: Tiling) -> str:
        rows, columns = (range(1, count + 1) for count in tiling.grid)
        lines = ["".join(f"<fake_token_around_image><row_{r}_col_{c}>{MARK}" for c in columns) for r in rows]
        return "".join(f"{line}\n" for line in lines) + "\n" * bool(lines) + self._style.expanded
