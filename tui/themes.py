"""snugllm's dark and light themes. Textual's built-in themes are offered too."""

import os

from rich.terminal_theme import TerminalTheme
from textual.color import Color
from textual.theme import Theme

DARK = Theme(
    name="snug-dark",
    primary="#6aa7f0",
    secondary="#4fb8b0",
    accent="#c08cf0",
    success="#7cc47f",
    warning="#e2b35c",
    error="#ef7580",
    foreground="#dcdfe6",
    background="#16181d",
    surface="#20232b",
    panel="#2b2f3a",
)
LIGHT = Theme(
    name="snug-light",
    primary="#1f66c1",
    secondary="#0e7f78",
    accent="#8546c4",
    success="#2a8038",
    warning="#a86a00",
    error="#c8303e",
    foreground="#22262e",
    background="#fcfbf8",
    surface="#f0eee8",
    panel="#e2dfd6",
    dark=False,
)


def terminal_colours(theme: Theme) -> TerminalTheme:
    """Maps ANSI colour names, which the memory bar uses, to the theme's colours."""
    names = ("background", "error", "success", "warning", "primary", "accent", "secondary", "foreground")
    colours = [Color.parse(getattr(theme, name)).rgb for name in names]
    return TerminalTheme(colours[0], colours[-1], colours, [(128, 132, 142), *colours[1:]])


def first_theme() -> str:
    """Some terminals say in COLORFGBG that their background is white."""
    is_light = os.environ.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15")
    if os.environ.get("NO_COLOR"):
        return "ansi-light" if is_light else "ansi-dark"  # these keep the terminal's background
    return LIGHT.name if is_light else DARK.name
