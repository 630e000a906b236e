"""Why another engine did not start, read from its log."""

from .diagnosis import Diagnosis, Finding
from .reader import read_log

__all__ = ["Diagnosis", "Finding", "read_log"]
