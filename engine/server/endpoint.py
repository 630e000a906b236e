"""The base classes of endpoints. One object is one HTTP request and its answer."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, Protocol

from ..models.tasks import Task
from .admission import parsed_bytes
from .bodies import Body, BodyLimit, prompt_limit
from .wire import Json


class Parsed(Protocol):
    @property
    def model(self) -> str: ...


class Endpoint:
    """Construction checks everything, off the event loop and before any header is sent.

    It keeps no more of the body than the answer needs, since the request may wait long.
    """

    tasks: ClassVar[tuple[Task, ...]]  # of the models that it can use, the best first
    body_type: ClassVar[type[Body]]
    takes_pictures: ClassVar[bool] = False

    def __init__(self, service: Any, model: str, body: Any) -> None:
        """`service` is a `LoadedModel` of one of `tasks`, and `model` is its name in the API."""
        self.model, self.size_bytes = model, 0

    @classmethod
    def limit(cls, context_tokens: int) -> BodyLimit:
        return prompt_limit(context_tokens)

    @classmethod
    def parse(cls, content: bytes, content_type: str, context_tokens: int) -> Parsed:
        """As JSON, whatever the content type says: `curl -d` calls JSON a form."""
        return cls.body_type.parse(content, context_tokens)

    def keep(self, *values: object) -> None:
        """Counts parsed JSON that will outlive the body."""
        self.size_bytes += sum(map(parsed_bytes, values))


class Text(NamedTuple):
    content: str
    media_type: str


class DirectEndpoint(Endpoint, ABC):
    """For a task that has no token loop to follow."""

    input_tokens = 0  # for the request log

    @abstractmethod
    async def answer(self) -> Json | Text:
        """It is cancelled if the client leaves."""
