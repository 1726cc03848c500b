"""The largest input that terrain takes. Each limit is above any published model."""

from terrain.errors import TerrainError

HEADER_BYTES = 32 * 2**20
JSON_BYTES = 64 * 2**20
TENSORS = 300_000
NAME_LENGTH = 1_000
AXES = 8
NESTING = 200
SHORT_SIDE = 32_768
LONG_SIDE = 2**26


def check(what: str, amount: int, limit: int) -> None:
    """Refuse an amount past its limit. `what` opens the message, as in "the number of tensors"."""
    if amount > limit:
        raise TerrainError(f"{what} is {amount:,}, past terrain's limit of {limit:,}")
