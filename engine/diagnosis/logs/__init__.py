"""Why another engine did not start, read from its log."""

from .diagnosis import Diagnosis, LogFinding
from .reader import read_log

__all__ = ["Diagnosis", "LogFinding", "read_log"]
