"""Names for the data that has no fixed type, because it comes from a file or goes into one.

A record that terrain builds and reads itself is a dataclass or a TypedDict, beside the code that builds it.
"""

from collections.abc import Mapping
from typing import Any

type JsonValue = Any
"""Whatever JSON can hold. Whoever takes one from a user's file checks its type before using it."""

type Json = dict[str, JsonValue]
"""A JSON object: a parsed file, a result's metadata, or what `--json` prints."""

type Config = Mapping[str, JsonValue]
"""Settings by name, only to be read: a model's config, a section of one, or a metric's settings."""
