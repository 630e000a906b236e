"""Takes every chat template in a folder through a tool-calling conversation, at each reasoning effort.

    python scripts/chat_templates.py PATH/TO/llama.cpp/models/templates

A template works if, at every effort, each prompt of the conversation renders and holds all that was said,
and a reply with reasoning and calls is parsed. The template's own way of writing a call and a thought must
be read back too. The model is a script, and the tokenizer has a token for each byte.
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from snugllm import Error, Sampling
from snugllm.engine.server.fields import call_message, thinking_values
from snugllm.engine.text.chat.messages import ToolCall
from snugllm.engine.text.chat.request import Chat, Effort, Tool
from snugllm.engine.text.chat.template import ChatTemplate
from snugllm.engine.text.options import TextOptions
from snugllm.engine.text.output import OutputPiece
from snugllm.engine.text.output_factory import OutputFactory
from snugllm.engine.text.parsers.formats import ANALYSIS, HARMONY, MARKERS, MESSAGE, START
from snugllm.engine.text.prompts import Prompts
from snugllm.engine.text.tokenizer.hugging_face import HuggingFaceTokenizer

PROPERTIES = {"sku": {"type": "string", "description": "The part's code"}, "bin": {"type": "integer"}}
STOCK = Tool("stock", "Count a part", {"type": "object", "properties": PROPERTIES, "required": ["sku"]})
CALLS = [ToolCall("c1", "stock", {"sku": "A7-left", "bin": 3}), ToolCall("c2", "stock", {"sku": "A7-right"})]
THOUGHT = "The shelves will know."
ENTRIES = [call_message(call.id, call.name, json.dumps(call.arguments)) for call in CALLS]
HISTORY: list[dict[str, Any]] = [
    {"role": "system", "content": "Keep the store."},
    {"role": "user", "content": "How many hinges?"},
    {"role": "assistant", "content": "", "reasoning": THOUGHT, "tool_calls": ENTRIES},
    {"role": "tool", "tool_call_id": "c1", "content": "twelve left"},
    {"role": "tool", "tool_call_id": "c2", "content": "thirty right"},
    {"role": "assistant", "content": "Forty-two."},
    {"role": "user", "content": "And screws?"},
]
TURNS = (2, 5, 7)  # how many of the messages each request has


class Fault(Exception):
    """What a template, or snugllm with it, got wrong."""


@dataclass(frozen=True)
class Outcome:
    verdict: str  # native, taught or fails
    detail: str


def tokenizer_for(source: str) -> HuggingFaceTokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    markers = {each for each in MARKERS - {ANALYSIS.opener} if each in source}  # that is a token and a word
    markers |= {*re.findall(r"<\|\w+\|>", source)}
    inner.add_special_tokens(["<s>", "</s>", *sorted(markers)])
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    return HuggingFaceTokenizer("model", inner, named, {}, TextOptions(ChatTemplate(source, "The template")))


class Trial:
    def __init__(self, source: str) -> None:
        self.tokenizer = tokenizer = tokenizer_for(source)
        self._prompts = Prompts(tokenizer, 1024)
        self._outputs = OutputFactory(tokenizer, 1024, frozenset({tokenizer.eos_id or 0}))

    def prompt(self, chat: Chat) -> str:
        return b"".join(map(self.tokenizer.bytes_of, self._prompts.chat(chat, 1 << 16).ids)).decode()

    def check(self, effort: str | None) -> None:
        for count in TURNS:
            chat = Chat(HISTORY[:count], [STOCK], template_kwargs=thinking_values(effort, {}))
            prompt = self.prompt(chat)
            if lost := [text for text in _said(HISTORY[:count]) if text not in prompt]:
                raise Fault(f"the prompt lacks {lost[0]!r}")
            self._check_reply(chat)
        self._check_own_writing(thinking_values(effort, {}))

    def _check_own_writing(self, values: dict[str, Any]) -> None:
        """Takes the reply from the template, and not from snugllm's own writer."""
        chat = Chat(HISTORY[:2], [STOCK], template_kwargs=values)
        thinking, form = self.tokenizer.thinking, self.tokenizer.call_format
        opened = re.search(r"(?i)<(?![^<>]*(/|end_))[^<>]*think[^<>]*>\s*\Z", self.prompt(chat))
        if opened and self._prompts.chat(chat, 1 << 16).stage != "thinking":
            raise Fault(f"reasoning after {opened[0].strip()} would be taken for the answer")
        history = [*HISTORY[:2], HISTORY[2] | {"tool_calls": ENTRIES[:1]}, HISTORY[3]]
        turn = self.prompt(replace(chat, messages=history)).partition(HISTORY[1]["content"])[2]
        before, shown, after = turn.partition(THOUGHT)
        if shown and not (thinking and thinking.opener in before and thinking.closer in after):
            raise Fault(f"reasoning after {before.strip()[-32:]!r} would be taken for the answer")
        turn = after if shown else turn
        start = " to=" if form == HARMONY else '{"name"' if form.bare else form.opener
        written = turn[turn.rfind(start, 0, turn.find("A7-left")) :].partition(HISTORY[3]["content"])[0]
        if _calls(self._read(chat, written))[:1] != [(CALLS[0].name, CALLS[0].arguments)]:
            raise Fault("the template's own call was misread")

    def _read(self, chat: Chat, written: str) -> list[OutputPiece]:
        output = self._outputs.chat(chat, self._prompts.chat(chat, 1 << 16), Sampling())()
        pieces: list[OutputPiece] = []
        for token in self.tokenizer.encode(f"{written}</s>", add_special_tokens=False):
            if not (pieces and pieces[-1].finish_reason):
                pieces.append(output.read(token, last=False))
        return pieces

    def _check_reply(self, chat: Chat) -> None:
        tokenizer, prompt = self.tokenizer, self._prompts.chat(chat, 1 << 16)
        made = CALLS[:1] if tokenizer.call_format == HARMONY else CALLS  # its turn ends with its first call
        thinking, written = prompt.thinking, tokenizer.call_format.write(made)
        thought = THOUGHT if thinking and prompt.stage != "answering" else ""
        if thinking == ANALYSIS:
            final = "" if tokenizer.call_format == HARMONY else f"<|channel|>final{MESSAGE}"
            written = f"{thinking.opener}{MESSAGE}{thought}{thinking.closer}{START}assistant{final}{written}"
        elif thinking and thought:
            opener = "" if prompt.stage == "thinking" else thinking.opener + thinking.label
            written = opener + thought + thinking.closer + written
        pieces = self._read(chat, written)
        if _calls(pieces) != [(call.name, call.arguments) for call in made] or any(p.text for p in pieces):
            raise Fault("the reply's calls were misread")
        if "".join(piece.reasoning for piece in pieces) != thought:
            raise Fault("the reply's reasoning was misread")


def _calls(pieces: list[OutputPiece]) -> list[tuple[str, Any]]:
    return [(call.name, json.loads(call.arguments)) for piece in pieces for call in piece.calls]


def _said(messages: list[dict[str, Any]]) -> Iterator[str]:
    yield from (STOCK.description, "sku")
    for message in messages:
        yield message["content"]
        yield from (call.arguments["sku"] for call in CALLS if "tool_calls" in message)


def outcome(source: str) -> Outcome:
    effort = None
    try:
        trial = Trial(source)
        for effort in (None, *Effort):
            trial.check(effort)
    except (Error, Fault) as error:
        reason = " ".join(str(error).split())[:160]
        return Outcome("fails", f"{reason} (effort {effort})" if effort else reason)
    taught = "To call a tool, reply in exactly this format" in trial.prompt(Chat(HISTORY[:2], [STOCK]))
    thinking, parser = trial.tokenizer.thinking, trial.tokenizer.call_format.parser
    return Outcome("taught" if taught else "native", f"{parser} {thinking.opener if thinking else ''}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a folder of .jinja files")
    paths = sorted(parser.parse_args().folder.glob("*.jinja"))
    if not paths:
        parser.error("The folder has no .jinja files.")
    verdicts = Counter[str]()
    for path in paths:
        found = outcome(path.read_text("utf-8", errors="replace"))
        verdicts[found.verdict] += 1
        print(f"{path.stem:56}{found.verdict:8}{found.detail}".rstrip())
    native, taught = verdicts["native"], verdicts["taught"]
    print(f"{native + taught} of {len(paths)} work: {native} native and {taught} taught.")


if __name__ == "__main__":
    main()
