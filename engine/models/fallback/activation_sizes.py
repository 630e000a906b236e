"""How wide a layer's activations are in an engine that makes all of its input projections at once."""

from ..spec import Attention, GatedDeltaNet, Mixer


def mixer_widths(mixer: Mixer) -> tuple[int, int]:
    """For one token: the numbers that its input projections make, and those that it mixes them into."""
    widths = {name: view.width for name, view in mixer.activations(0).items()}
    if isinstance(mixer, Attention):
        return widths["qkv"] + widths.get("gates", 0), widths["attended"]
    if isinstance(mixer, GatedDeltaNet):
        return widths["qkv"] + widths["gates"] + widths["rates"], widths["results"]
    return max(widths["qkv"], widths["values"]), max(widths["queries"], widths["attended"])
