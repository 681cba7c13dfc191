"""The parts that a format's description is declared with."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple


class Codec(NamedTuple):
    """Both take the file's code too: its numbers by image on the way out, and its images in a row on the way in."""

    write: Callable[[Any, dict[bytes, int]], Any]
    read: Callable[[Any, list[bytes]], Any]
    attribute: str | None = None  # This is what the classes call a field, if not what the file does.


def each(item: Codec, made: Callable[[Any], Any] = tuple) -> Codec:
    return Codec(
        lambda value, code: [item.write(one, code) for one in value],
        lambda stored, code: made(item.read(one, code) for one in stored),
    )


def by_name(item: Codec) -> Codec:
    return Codec(
        lambda value, code: {name: item.write(one, code) for name, one in value.items()},
        lambda stored, code: {name: item.read(one, code) for name, one in stored.items()},
    )


def record(made: Callable[..., Any], optional: Collection[str] = (), /, **fields: Codec) -> Codec:
    """Optional fields are left out when empty. An unknown one is an error, since it could change what the rest mean."""

    def write(value: Any, code: dict[bytes, int]) -> dict[str, Any]:
        stored = {name: field.write(getattr(value, field.attribute or name), code) for name, field in fields.items()}
        return {name: item for name, item in stored.items() if item or name not in optional}

    def read(stored: Mapping[str, Any], code: list[bytes]) -> Any:
        names = stored.keys() | (fields.keys() - optional)
        return made(**{fields[name].attribute or name: fields[name].read(stored[name], code) for name in names})

    return Codec(write, read)


JSON = Codec(lambda value, _: value, lambda stored, _: stored)
TUPLE = each(JSON)
SET = Codec(lambda value, _: sorted(value), lambda stored, _: frozenset(stored))
CODE = Codec(lambda image, code: code.setdefault(image, len(code)), lambda number, code: code[number])
