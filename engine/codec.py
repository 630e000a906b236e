"""JSON for frozen dataclasses. pydantic is imported only on use, since the engine's core runs without it."""

import json
from typing import Any, ClassVar, Self

from .errors import BadSetting, Error, brief


class JsonData:
    """For a dataclass. Its JSON also shows its properties, which are not read back."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid"}

    def to_json(self) -> str:
        from pydantic import TypeAdapter

        shown = {name: getattr(self, name) for name in _properties(type(self))}
        return json.dumps(shown | TypeAdapter(type(self)).dump_python(self, mode="json"))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        from pydantic import TypeAdapter, ValidationError

        try:
            if isinstance(values := json.loads(text), dict):
                values = {name: values[name] for name in values if name not in _properties(cls)}
            made = TypeAdapter(cls).validate_python(values)
            for name, value in values.items():  # pydantic takes "yes" for true, and true for 1
                if isinstance(value, bool) != isinstance(getattr(made, name), bool):
                    raise ValueError(f"{name} is {brief(value)}, which is of the wrong type")
            return made
        except ValidationError as error:
            first = error.errors()[0]
            if isinstance(ours := first.get("ctx", {}).get("error"), Error):
                raise ours from None
            field = ".".join(map(str, first["loc"])) or "it"
            causes = {
                "missing": f"{field} is missing",
                "dataclass_type": f"{field} is not an object",
                "unexpected_keyword_argument": f"it has no field {brief(field)}",
            }
            cause = causes.get(first["type"], f"{field}: {brief(first['input'])} ({first['msg']})")
        except (ValueError, RecursionError) as error:
            cause = str(error)
        fix = "Give what to_json wrote, in this version of snugllm."
        raise BadSetting(f"This is not the JSON of {cls.__name__}: {cause}.", fix)


def _properties(kind: type) -> list[str]:
    return [name for name, member in vars(kind).items() if isinstance(member, property)]
