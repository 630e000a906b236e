"""Why another engine did not start, read from its log."""

from .reader import read_log
from .verdict import Diagnosis, LogFinding

__all__ = ["Diagnosis", "LogFinding", "read_log"]
