"""A multipart form, parsed in memory. Starlette's parser would spool a file to disk."""

from typing import Any

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from ..errors import BadRequest

_MOST_PARTS = 64


def parse_form(content: bytes, content_type: str, fix: str) -> dict[str, list[bytes]]:
    """The values under each name, files' contents among them. `name[]` counts as `name`."""
    kind, parameters = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data" or not parameters.get(b"boundary"):
        raise BadRequest("The body is not multipart/form-data with a boundary.", fix)
    parts, ended = list[tuple[bytes, bytes]](), list[bool]()

    def add(name: bytes | None, value: bytes | None) -> None:
        parts.append((name or b"", value or b""))
        if len(parts) > _MOST_PARTS:
            raise BadRequest(f"The form has over {_MOST_PARTS} parts.", fix)

    def add_file(file: Any) -> None:
        add(file.field_name, file.file_object.getvalue())

    try:
        parser = FormParser(
            "multipart/form-data",
            lambda field: add(field.field_name, field.value),
            add_file,
            lambda: ended.append(True),
            boundary=parameters[b"boundary"],
            config={"MAX_MEMORY_FILE_SIZE": len(content) + 1},
        )
        parser.write(content)
    except FormParserError as error:
        raise BadRequest(f"The form is malformed ({str(error)[:100]}).", fix) from None
    if not ended:
        raise BadRequest("The form is cut short.", "Send it again.")
    form: dict[str, list[bytes]] = {}
    for name, value in parts:
        form.setdefault(name.decode(errors="replace").removesuffix("[]"), []).append(value)
    parts.clear()  # the parser refers to itself, so it outlives this call
    return form
