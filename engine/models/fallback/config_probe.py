"""Reads a config with its class in transformers. `config_class.py` runs this, usually as a child process."""

import json
import os
import sys
from contextlib import suppress
from typing import Any

from ....kernels.child_process import tell

_PROPERTIES = ("layer_types", "layers_block_type", "head_dim", "num_hidden_layers", "kv_sharing_modes")
_SECTIONS = ("attn_config", "ffn_config")


def read_by_class(question: str) -> dict[str, Any]:
    """The text model's values under all their names. Empty if the class refuses the config."""
    from transformers import AutoConfig

    values = json.loads(question, object_hook=_float_or_object)
    try:
        config = AutoConfig.for_model(values.pop("model_type"), **values).get_text_config(decoder=True)
        varying = sorted(getattr(config, "per_layer_attributes", None) or ())
        layers = [_plain(layer, varying) for layer in config.per_layer_config] if varying else []
        found = _plain(config, sorted({*vars(config), *config.attribute_map, *_PROPERTIES} - {*varying}))
        for name in _SECTIONS:
            if hasattr(section := getattr(config, name, None), "to_dict"):
                found[name] = _plain(section, list(vars(section)))
    except Exception:  # each class validates in its own way
        return {}
    return (
        (layers[0] if layers else {})
        | found
        | {"per_layer_config": dict(zip(map(str, range(len(layers))), layers, strict=True))}
    )


def _float_or_object(values: dict[str, Any]) -> object:
    """transformers saves infinity as {"__float__": "Infinity"}."""
    special = values.get("__float__")
    return float(special) if special in ("Infinity", "-Infinity", "NaN") else values


def _plain(config: object, names: list[str]) -> dict[str, Any]:
    """Those of its attributes that JSON can hold."""
    values = {}
    for name in names:
        with suppress(AttributeError, TypeError, ValueError):
            values[name] = json.loads(json.dumps(getattr(config, name), allow_nan=False))
    return values


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then takes it to be absent
    tell(values=read_by_class(sys.argv[1]))
