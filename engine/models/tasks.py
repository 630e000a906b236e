"""What a model is for. Each task has its own routes and its own kind of service."""

from typing import Literal

Task = Literal["generate", "embed", "score", "transcribe"]

# They complete "MODEL ...".
DOES: dict[Task, str] = {
    "generate": "generates text",
    "embed": "makes embeddings",
    "score": "scores pairs of texts for reranking",
    "transcribe": "transcribes speech",
}
