"""The system's clipboard, for terminals that ignore OSC 52."""

import contextlib
import os
import shutil
import subprocess

# (the environment variable that the tool needs, or None; its command; its encoding)
_TOOLS = (
    (None, ("pbcopy",), "utf-8"),
    ("WAYLAND_DISPLAY", ("wl-copy",), "utf-8"),
    ("DISPLAY", ("xclip", "-selection", "clipboard"), "utf-8"),
    ("DISPLAY", ("xsel", "--clipboard", "--input"), "utf-8"),
    (None, ("clip.exe",), "utf-16"),
    ("TMUX", ("tmux", "load-buffer", "-w", "-"), "utf-8"),  # tmux ignores a pane's OSC 52 by default
)


def copy_with_tool(text: str) -> bool:
    for variable, command, encoding in _TOOLS:
        if (variable is None or os.environ.get(variable)) and shutil.which(command[0]):
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                content, quiet = text.encode(encoding), subprocess.DEVNULL
                subprocess.run(command, input=content, stdout=quiet, stderr=quiet, timeout=3, check=True)
                return True
    return False
