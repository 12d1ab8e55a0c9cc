"""JSON, whether it is a file of its own or lies in a header."""

from __future__ import annotations

import json
import reprlib
from typing import Any

LIMIT = 100_000_000  # bytes; safetensors' own limit for a header


def parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    """A JSON object. A repeated key is refused, since one of its values would be lost."""
    try:
        parsed = json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at line {error.lineno} column {error.colno}"
    except UnicodeDecodeError as error:
        before = error.object[: error.start]
        line, column = before.count(b"\n") + 1, len(before) - before.rfind(b"\n")
        problem = f"a byte that is not {error.encoding} at line {line} column {column}"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    else:
        if isinstance(parsed, dict):
            return parsed
        problem = f"expected an object at line 1 column 1, not {reprlib.repr(parsed)}"
    raise ValueError(f"{what} is not valid JSON: {problem}; correct it")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{reprlib.repr(key)} appears twice")
        found[key] = value
    return found
