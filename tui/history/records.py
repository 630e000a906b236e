"""A conversation as it is kept: a tree of messages, of which one branch is shown.

Editing, regenerating and a second chat on the same conversation all add branches, so none loses anything.
"""

import time
import uuid
from dataclasses import dataclass, field
from typing import Any, Literal

from ...engine.sampling import Sampling

SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens", "seed")


def _new_id() -> str:
    return uuid.uuid4().hex


def sampling_values(sampling: Sampling) -> dict[str, Any]:
    return {name: value for name in SAMPLING_FIELDS if (value := getattr(sampling, name)) is not None}


@dataclass(frozen=True)
class Attachment:
    name: str
    text: str


@dataclass(frozen=True)
class AttachedPicture:
    name: str
    media_type: str
    content: bytes = field(repr=False)  # the file, unchanged


Attached = Attachment | AttachedPicture


@dataclass(eq=False, kw_only=True)
class Message:
    role: Literal["user", "assistant"]
    text: str = ""
    parent: str | None = None
    id: str = field(default_factory=_new_id)
    created: float = field(default_factory=time.time)
    attachments: tuple[Attached, ...] = ()
    # Only a reply has the remaining fields.
    reasoning: str = ""
    ending: str | None = None  # done, stopped, max_tokens, context or failed; None until it has ended
    model: str | None = None
    first_seen: str | None = None  # the oldest message that the model saw
    details: dict[str, Any] = field(default_factory=dict)  # its sampling settings, token counts and timings

    @property
    def text_files(self) -> list[Attachment]:
        return [each for each in self.attachments if isinstance(each, Attachment)]

    @property
    def pictures(self) -> list[AttachedPicture]:
        return [each for each in self.attachments if isinstance(each, AttachedPicture)]

    @property
    def remark(self) -> str:
        """Why a reply that has ended is incomplete, or else an empty string."""
        return _REMARKS.get(self.ending, "") if self.role == "assistant" else ""


_REMARKS = {
    None: "The reply was interrupted.",
    "stopped": "Stopped.",
    "max_tokens": "The reply was cut off by --max-tokens.",
    "context": "The reply was cut off by the end of the context.",
    "failed": "The reply failed.",
}


@dataclass(eq=False, kw_only=True)
class Record:
    id: str = field(default_factory=_new_id)
    title: str = ""
    created: float = field(default_factory=time.time)
    model: str = ""
    system: str | None = None
    sampling: Sampling = field(default_factory=Sampling)  # only what the user set
    thinking: bool | None = None  # None leaves it to the model's chat template
    head: str | None = None  # the end of the branch that is shown
    messages: dict[str, Message] = field(default_factory=dict)  # each after its parent

    @property
    def settings(self) -> dict[str, Any]:
        """What the history and an export keep under `sampling`."""
        return sampling_values(self.sampling) | ({} if self.thinking is None else {"thinking": self.thinking})

    def branch(self) -> list[Message]:
        found, link = [], self.head
        while link is not None:
            found.append(self.messages[link])
            link = found[-1].parent
        return found[::-1]

    def children(self) -> dict[str | None, list[Message]]:
        """Messages by parent, oldest first. Siblings are versions of one another."""
        found: dict[str | None, list[Message]] = {}
        for message in list(self.messages.values()):
            found.setdefault(message.parent, []).append(message)
        return found
