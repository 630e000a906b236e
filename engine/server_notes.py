"""Running servers. Each keeps a note in the cache folder, so that other commands need not probe ports.

A note that outlives its process is known by the start time. It never holds an API key.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from .hardware.reservations import is_running, started_at
from .home import cache_folder, recall, remember
from .settings import Settings

KEY_VARIABLES = ("SNUGLLM_API_KEY", "VLLM_API_KEY")  # which a server and its clients both read
_PATH_SETTINGS = ("chat_template", "generation_config", "mmproj")


@dataclass(frozen=True)
class NotedModel:
    name: str  # in the API
    checkpoint: str  # its name, or its absolute path
    options: dict[str, Any]  # the fields of `Settings` that are set
    loaded: bool

    @classmethod
    def of(cls, name: str, checkpoint: str, settings: Settings, *, loaded: bool) -> "NotedModel":
        return cls(name, lasting_name(checkpoint), lasting_options(settings), loaded)


@dataclass(frozen=True)
class RunningServer:
    host: str
    port: int
    models: tuple[NotedModel, ...]
    on_demand: dict[str, Any] | None = None  # the options of any other downloaded model, if it loads those

    @property
    def url(self) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"


def lasting_name(model: str) -> str:
    """A name that finds the model from any working folder."""
    path = os.path.expanduser(model)
    return os.path.abspath(path) if os.path.exists(path) else model


def lasting_options(settings: Settings) -> dict[str, Any]:
    unset = vars(Settings(settings.model))
    changed = {name: value for name, value in vars(settings).items() if value != unset[name]}
    return changed | {name: lasting_name(changed[name]) for name in _PATH_SETTINGS if name in changed}


def announce(server: RunningServer) -> None:
    """Replaces this process's note."""
    remember(
        _own_path(), {"process_id": os.getpid(), "started": started_at(psutil.Process())} | asdict(server)
    )


def withdraw() -> None:
    with suppress(OSError):
        _own_path().unlink()


def running_servers() -> list[RunningServer]:
    return [server for path in sorted(_folder().glob("*.json")) for server in _read(path)]


def loaded_models() -> set[str]:
    """The names of the checkpoints that are loaded in any server. A folder or file has its absolute path."""
    return {model.checkpoint for server in running_servers() for model in server.models if model.loaded}


def _read(path: Path) -> Iterable[RunningServer]:
    match note := recall(path):
        case {"process_id": int(process_id), "started": float(started)} if is_running(process_id, started):
            with suppress(KeyError, TypeError):  # another version's
                models = tuple(NotedModel(**each) for each in note["models"])
                yield RunningServer(note["host"], note["port"], models, note["on_demand"])
        case _:
            with suppress(OSError):
                path.unlink()


def _folder() -> Path:
    return cache_folder() / "servers"


def _own_path() -> Path:
    return _folder() / f"{os.getpid()}.json"
