"""Reads attachments and writes exports."""

import json
import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from urllib.parse import unquote

from ...engine.errors import BadRequest
from ..text import MAX_INPUT_BYTES, decoded, one_line, printable
from .records import Attachment, Message, Record


def typed_path(typed: str) -> Path:
    """Dropping a file on a terminal types its path quoted, escaped or as a URL."""
    spellings = [typed.strip(), unquote(typed.strip().removeprefix("file://"))]
    with suppress(ValueError):
        spellings += words if len(words := shlex.split(typed)) == 1 else []
    paths = [Path(os.path.expanduser(spelling)) for spelling in spellings]
    return next(filter(os.path.exists, paths), paths[-1 if typed.strip()[:1] in ("'", '"') else 0])


def read_attachment(typed: str, warn: Callable[[str], object]) -> Attachment:
    path = typed_path(typed)
    try:
        if path.exists() and not path.is_file():  # reading a pipe might never end
            raise BadRequest(f"{path} is not a file.", "Give a text file's path.")
        with path.open("rb") as stream:
            content = stream.read(MAX_INPUT_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise BadRequest(f"Cannot read {path}: {cause}.", "Check the path.") from None
    if not (text := decoded(content, path.name, warn)).strip():
        raise BadRequest(f"{path.name} is empty.", "Choose another file.")
    return Attachment(one_line(path.name), text)


def with_attachments(message: Message) -> str:
    """The message's text after its attachments, as the model reads it and as Markdown exports it."""
    parts = []
    for attachment in message.attachments:
        fence = "`" * (1 + max(map(len, re.findall("`+", attachment.text + " ``"))))
        parts.append(f"{attachment.name}:\n{fence}\n{attachment.text.rstrip()}\n{fence}")
    return "\n\n".join(filter(None, (*parts, message.text)))


def export_name(record: Record, typed: str) -> str:
    """The typed name; or, if it is empty or only a format, an unused name in the working folder."""
    if (kind := typed.lower().lstrip(".")) not in ("", "md", "markdown", "json"):
        return typed
    suffix = ".json" if kind == "json" else ".md"
    stem = re.sub(r"\W+", "-", record.title.lower())[:48].strip("-") or "conversation"
    names = (f"{stem}{f'-{number}' * (number > 1)}{suffix}" for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def export(record: Record, typed: str) -> Path:
    """Writes JSON if the name ends in .json, or else Markdown, to a new file with mode 600."""
    if not record.messages:
        raise BadRequest("There is nothing to export yet.")
    path = typed_path(typed)
    content = (_as_json if path.suffix.lower() == ".json" else _as_markdown)(record)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with open(descriptor, "w", encoding="utf-8", errors="replace") as stream:
                stream.write(content)
        except OSError:
            path.unlink()
            raise
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise BadRequest(f"Cannot write {path}: {cause}.", "Choose another name or folder.") from None
    return path


def _as_markdown(record: Record) -> str:
    parts = [f"# {record.title}", *(["## System", record.system] if record.system else [])]
    for message in record.branch():
        parts.append("## You" if message.role == "user" else f"## {message.model}")
        if thought := message.reasoning.strip():
            parts.append(f"<details><summary>Reasoning</summary>\n\n{_fence_closed(thought)}\n\n</details>")
        parts += [_fence_closed(with_attachments(message)), message.remark and f"*{message.remark}*"]
    return printable("\n\n".join(filter(None, parts))) + "\n"


def _fence_closed(text: str) -> str:
    """Closes a code fence that a stopped reply left open, or it would swallow the rest of the export."""
    from markdown_it import MarkdownIt

    last = MarkdownIt().parse(f"{text}\n\nnext")[-1:]
    return f"{text.rstrip()}\n{last[0].markup}" if last and last[0].type == "fence" else text


def _as_json(record: Record) -> str:
    def stamp(moment: float) -> str:
        return datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds")

    content = {
        "schema": 1,
        **{name: getattr(record, name) for name in ("id", "title", "model", "system", "head")},
        "created": stamp(record.created),
        "sampling": record.settings,
        "messages": [asdict(m) | {"created": stamp(m.created)} for m in list(record.messages.values())],
    }
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"
