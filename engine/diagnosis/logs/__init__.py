"""`llm doctor --log`: finds in another engine's log why it did not start."""

from .reader import read_log
from .verdict import Diagnosis, LogFinding

__all__ = ["Diagnosis", "LogFinding", "read_log"]
