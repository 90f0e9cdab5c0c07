"""Lists and objects that were saved as the text of one cell."""

import ast
import json
import re
from contextlib import suppress
from decimal import Decimal

from rollbook.files.json_values import UNREADABLE

_STRING = re.compile(r"""(")(?:[^"\\]++|\\.)*+"?|(')(?:[^'\\]++|\\.)*+'?""")


def unpacked(value: object) -> object:
    """Parse a list or an object that is in a string, as JSON or as pandas prints it."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        bare = _STRING.sub(r"\1\2", value) if "'" in value else ""
        with suppress(*UNREADABLE, SyntaxError, TypeError, MemoryError):
            if "'" not in bare:  # Only Python puts text in single quotes.
                return json.loads(value, parse_float=Decimal)
            # NumPy prints no commas, and Python would join such strings into one.
            if not re.search(r"""['"]\s+['"]""", bare):
                return ast.literal_eval(value.strip())
    return value
