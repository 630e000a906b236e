"""From a request's bytes to checked fields. Each limit is applied before what it bounds is allocated."""

import asyncio
import codecs
import re
from collections.abc import Mapping
from itertools import accumulate, islice
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

from fastapi import Request
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json
from starlette.requests import ClientDisconnect

from ..errors import BadRequest, ContextExceeded, brief
from ..text.pictures.parts import MOST_BASE64_BYTES
from ..units import MIB, format_size
from .admission import Ticket
from .failures import BodyTooLarge, TooSlow

MAX_DEPTH = 64
UPLOAD_SECONDS = 120
# A body this far past the limit is still taken for a long history, which its agent can shorten.
_DRAINED_BYTES = 4 * MIB

# The closing quote is optional, so that a string without one is scanned only once.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
# A whole string of base64, perhaps as a data: URL, with the escapes that JSON libraries put in one.
_BASE64 = re.compile(rb'"(?:data:[ !#-+\--~]{0,200},)?(?:[\w+/=-]++|\\[/nr]|\\u00[23][BbDd])*+"')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))

_Item = TypeVar("_Item")
# Without fail_fast, pydantic would describe every bad item of a long list. Lua writes an empty one as {}.
Items = Annotated[
    list[_Item], Field(fail_fast=True), BeforeValidator(lambda each: [] if each == {} else each)
]


def most_body_bytes(context_tokens: int) -> int:
    """A body costs up to twenty times its size while it is parsed and translated."""
    return MIB + 32 * context_tokens


def most_values(context_tokens: int) -> int:
    """How many JSON values a body may have, counting keys."""
    return (1 << 16) + 2 * context_tokens


class Fields(BaseModel):
    """A JSON object. Keys that we do not know are ignored."""

    model_config = ConfigDict(strict=True)
    # Fields that would change the answer and that we cannot honour, with the values that change nothing.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _as_meant(cls, values: object) -> object:
        """Clients send null for what they leave unset, and some write 40 as 40.0."""
        if not isinstance(values, dict):
            return {} if values == [] else values  # as PHP writes an empty object
        for name, harmless in cls.unsupported.items():
            if values.get(name) not in (None, *harmless):
                raise BadRequest(f"This route does not support {name}.", "Leave it out.", name)
        return {
            key: int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value
            for key, value in values.items()
            if value is not None
        }


class Body(Fields):
    model: str = ""

    @classmethod
    def parse(cls, content: bytes, context_tokens: int) -> Self:
        values = parse_json(content, most_values(context_tokens), "The body")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise _explained(error.errors(include_url=False)[0], values) from None


def parse_json(content: bytes, most: int, subject: str) -> dict[str, Any]:
    """Unlike Python's own, this parser makes no decoded copy of the whole, and refuses broken Unicode."""
    _check_shape(content, most, subject)
    try:
        values = from_json(content.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        fix = "Send a JSON object."
        if "hex escape" in str(error):  # JavaScript writes one when it cuts a string inside an emoji
            fix = r"Remove the \uD800 to \uDFFF there, which is half of a character."
        elif content.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd")):  # gzip, zstd
            fix = "Send it without compression."
        raise BadRequest(f"{subject} is not valid JSON in UTF-8 ({error}).", fix) from None
    if not isinstance(values, dict):
        raise BadRequest(f"{subject} is {brief(values)}.", "Send a JSON object.")
    return values


class BodyLimit(NamedTuple):
    most_bytes: int
    refusal: BadRequest  # for a body that is larger
    copies: int = 2  # counted while it arrives: as it grows, it leaves holes in the heap


def prompt_limit(context_tokens: int) -> BodyLimit:
    most_bytes = most_body_bytes(context_tokens)
    found = (
        f"This model's maximum context length is {context_tokens} tokens,"
        f" but the request has over the {most_bytes:,} bytes allowed for that."
    )
    fix = "Shorten the prompt, and leave out any picture or file that this model cannot see."
    return BodyLimit(most_bytes, ContextExceeded(found, fix))


def with_pictures(limit: BodyLimit) -> BodyLimit:
    """For a model that sees. The plan has room for this body's copies, so it is counted once."""
    found = (
        f"{limit.refusal.message[:-1]} and the {format_size(MOST_BASE64_BYTES)} for its pictures in base64."
    )
    refusal = ContextExceeded(found, "Shorten the prompt, or send fewer or smaller pictures.")
    return BodyLimit(limit.most_bytes + MOST_BASE64_BYTES, refusal, copies=1)


def base64_bytes(content: bytes, context_tokens: int) -> int:
    """How much of a body may be pictures. Unlike other text, that takes no more memory once it is parsed."""
    strings = (string.span() for string in islice(_STRING.finditer(content), most_values(context_tokens)))
    return sum(end - start for start, end in strings if _BASE64.fullmatch(content, start, end))


async def read_body(request: Request, content: bytearray, limit: BodyLimit, ticket: Ticket) -> None:
    """Reads the body into `content`."""
    most_bytes, size_bytes = limit.most_bytes, 0
    found, fix = limit.refusal.message, limit.refusal.fix
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > most_bytes + _DRAINED_BYTES:
        raise BodyTooLarge(found, fix)
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for piece in request.stream():
                size_bytes += len(piece)
                if size_bytes <= most_bytes:
                    ticket.admit(limit.copies * size_bytes)
                    content += piece
                elif size_bytes > most_bytes + _DRAINED_BYTES:
                    raise BodyTooLarge(found, fix)
    except ClientDisconnect:
        raise BadRequest("The request was cut short.", "Send it again.") from None
    except TimeoutError:
        raise TooSlow(f"The body did not arrive within {UPLOAD_SECONDS} s.", "Send it again.") from None
    if size_bytes > most_bytes:
        raise limit.refusal


def _check_shape(content: bytes, most: int, subject: str) -> None:
    """Limits values and nesting before parsing, since a small value then takes forty times its text."""
    skeleton, strings, start = bytearray(), 0, 0
    for string in islice(_STRING.finditer(content), most + 1):  # `sub` would take 200 bytes for each
        skeleton += content[start : string.start()]
        strings, start = strings + 1, string.end()
    skeleton += memoryview(content)[start:]
    brackets = skeleton.translate(None, _NOT_BRACKETS)
    if max(strings, len(brackets) // 2 + skeleton.count(b",") + skeleton.count(b":")) > most:
        raise BodyTooLarge(f"{subject} has over {most:,} JSON values.", "Send less at once.")
    if max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0) > MAX_DEPTH:
        raise BadRequest(f"{subject} is nested over {MAX_DEPTH} deep.", "Flatten it.")


def _explained(error: ErrorDetails, values: dict[str, Any]) -> BadRequest:
    name, node, tagged = "", values, False
    for place, step in enumerate(error["loc"], 1):
        # The path names the member of a union too, which is no part of the request.
        inner = 1 < place < len(error["loc"])
        if inner and not tagged and isinstance(node, dict) and step == (node.get("type") or "message"):
            tagged = True
            continue
        name += f"[{step}]" if isinstance(step, int) else f".{step[:60]}" if name else step
        try:
            node, tagged = node[step], False  # type: ignore[index]
        except (LookupError, TypeError):
            node = {}
    match error["type"]:
        case "value_error":  # one of our own
            refusal: BadRequest = error["ctx"]["error"]
            return refusal
        case "missing":
            return BadRequest(f"{name} is missing.", "Give it.", name)
        case "union_tag_invalid":
            found, known = brief(error["ctx"]["tag"]), error["ctx"]["expected_tags"]
            return BadRequest(f"{name} has the type {found}.", f"This server takes only {known}.", name)
        case "model_type" | "model_attributes_type":
            return BadRequest(f"{name} is {brief(error['input'])}.", "Give an object.", name)
    return BadRequest(f"{name} is {brief(error['input'])}.", f"{error['msg']}.", name)
