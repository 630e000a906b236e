"""The models that `serve` and `doctor` are given: as arguments, and in the config file's `models` list."""

from collections.abc import Sequence
from dataclasses import replace

from ..engine.errors import BadSetting
from ..engine.planning.lineup import Listed


def lineup(
    typed: Sequence[str], in_file: Sequence[Listed], names: Sequence[str] = (), *, on_demand: bool = False
) -> list[Listed]:
    """An argument that is an entry's name or model stands for that entry. `names` are for the arguments."""
    rest, chosen = list(in_file), list[Listed]()
    for model in typed:
        entry = next((each for each in rest if model in (*each.names, each.model)), None)
        chosen.append(rest.pop(rest.index(entry)) if entry else Listed(model))
    if names and len(chosen) == 1:
        chosen = [replace(chosen[0], names=tuple(names))]
    elif names and len(names) == len(chosen):
        chosen = [replace(each, names=(name,)) for each, name in zip(chosen, names, strict=True)]
    elif names:
        raise BadSetting(
            f"--served-model-name has {len(names)} name{'s' * (len(names) > 1)} for {len(chosen)} models.",
            "Give one for each MODEL, in order, or give each a `name` in the `models` list of --config.",
        )
    return [*chosen, *(replace(each, at_start=not on_demand) for each in rest)]
