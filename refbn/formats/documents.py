"""What every stored format shares: a JSON object, with a version."""

import json
from collections import Counter
from typing import Any

from refbn.errors import InputError, excerpt, listing

MAX_VALUES = 20_000_000


def load_document(text: str) -> dict[str, Any]:
    """A JSON object. A repeated key is refused, since JSON readers silently keep the last."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        times = Counter(key for key, _ in pairs)
        if repeated := [key for key in times if times[key] > 1]:
            raise InputError(f"{listing(repeated)} is given more than once")
        return dict(pairs)

    if sum(map(text.count, ",[{")) > MAX_VALUES:
        raise InputError(f"too large: the limit is {MAX_VALUES:,} values")
    try:
        document = json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}: invalid JSON: {error.msg}") from None
    except RecursionError:
        raise InputError("the JSON is nested too deeply") from None
    except ValueError as error:  # a repeated key, or an integer of thousands of digits
        raise InputError(str(error)) from None
    if not isinstance(document, dict):
        raise InputError("expected a JSON object")
    return document


def require_version(version: object, newest: int) -> None:
    if type(version) is not int or version < 1:
        raise InputError(f'"format" must be a whole number, not {excerpt(version)}')
    if version > newest:
        raise InputError(
            f"this has format {version}, newer than this refbn's {newest}; upgrade refbn"
        )
