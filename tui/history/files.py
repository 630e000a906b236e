"""Writes a conversation as Markdown or JSON."""

import base64
import json
import os
import re
from dataclasses import asdict
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from ...engine.errors import BadRequest
from ..text import printable
from .attachments import typed_path, with_attachments
from .records import Message, Record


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
        parts += [
            _fence_closed(with_attachments(message, "[Picture: {}]")),
            message.remark and f"*{message.remark}*",
        ]
    return printable("\n\n".join(filter(None, parts))) + "\n"


def _fence_closed(text: str) -> str:
    """Closes a code fence that a stopped reply left open, or it would swallow the rest of the export."""
    from markdown_it import MarkdownIt

    last = MarkdownIt().parse(f"{text}\n\nnext")[-1:]
    return f"{text.rstrip()}\n{last[0].markup}" if last and last[0].type == "fence" else text


def _as_json(record: Record) -> str:
    def stamp(moment: float) -> str:
        return datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds")

    def exported(message: Message) -> dict[str, object]:
        pictures = [
            {
                "name": each.name,
                "media_type": each.media_type,
                "base64": base64.b64encode(each.content).decode(),
            }
            for each in message.pictures
        ]
        changed = {"created": stamp(message.created), "attachments": [*map(asdict, message.text_files)]}
        return vars(message) | changed | ({"pictures": pictures} if pictures else {})

    content = {
        "schema": 1,
        **{name: getattr(record, name) for name in ("id", "title", "model", "system", "head")},
        "created": stamp(record.created),
        "sampling": record.settings,
        "messages": [*map(exported, list(record.messages.values()))],
    }
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"
