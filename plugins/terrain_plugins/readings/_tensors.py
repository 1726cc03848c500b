"""A result's health rows by tensor, and what kind of thing each tensor evidently is."""

import math
import re
from collections.abc import Sequence

from terrain import Finding, Json, Result, Row, measured

SMALLEST_SIDE = 16  # under which equal rows and low ranks happen by accident
BLOCK_ROLES = {"q", "k", "v", "o", "up", "gate", "down"}

_LOOKUP = re.compile(
    r"emb(?!edder)|pos|rel\w*_bias|bias_table|attention_bias|token|quer(y|ies)|codebook|sink", re.I
)
_TABLE = re.compile(r"(^|\.)(wte|wpe|shared)\.weight$")  # names of tables that do not say so
_NORM = re.compile(r"norm|(^|[._])(ln|bn)", re.I)
_NOT_TOKENS = re.compile(r"pos|time|temporal|type|segment|wpe|rel|mask|cls|class|quer|register|col|row", re.I)
_SCORES = re.compile(r"(^|[._])(w?q|w?k|query|key|w?qkv|kv|c_attn|in_proj)([._]|$)", re.I)
_STATISTIC = re.compile(r"running_|moving_|\.(mean|var)$|freq|cluster_size|embed_(avg|sum)|window|filters")


class Notice(Finding):
    """Shown like a finding, but healthy models have it too."""


class Tensors:
    def __init__(self, result: Result) -> None:
        self.result = result
        self.model: Json = result.metadata["models"][0]
        self._values = {
            name: {row.address: row.value for row in result.rows(metric, name)}
            for metric, name in result.statistics
            if metric == "health"
        }
        self._offset_gains = set(self.model.get("offset_gains", ()))
        self._plain_gains = set(self.model.get("plain_gains", ()))

    def rows(self, statistic: str) -> list[Row]:
        return measured(self.result, "health", statistic)

    def value(self, statistic: str, row: Row) -> float | None:
        return self._values.get(statistic, {}).get(row.address)

    def is_matrix(self, row: Row) -> bool:
        return len(self.result.shape(row)) > 1

    def is_layer(self, row: Row) -> bool:
        """It has neurons: an adapter gave it a role, or it is a module's weight that is no lookup table."""
        shape = self.result.shape(row)
        broadcast_vector = len(shape) > 2 and math.prod(shape[:-1]) == 1  # such as ConvNeXt V2's gates
        if len(shape) < 2 or broadcast_vector or _is_embedding(row):
            return False
        if row.kind != "other":
            return True
        *_, module, last = ["", *row.tensor.split(".")]
        return last in ("weight", "kernel") and not _LOOKUP.search(module) and min(shape[:2]) > 1

    def is_table(self, row: Row) -> bool:
        """A token table or an output head. Tables of positions and types may start as zeros, and stay so."""
        shape = self.result.shape(row)
        name = ".".join(row.tensor.split(".")[-2:])
        return _is_embedding(row) and len(shape) > 1 and shape[0] > 2 and not _NOT_TOKENS.search(name)

    def is_gain(self, row: Row) -> bool:
        """A norm's, as the model multiplies by it."""
        named = row.tensor.endswith(("weight", "gamma", "norm.scale"))
        is_vector = not self.is_matrix(row) and math.prod(self.result.shape(row)) > 1
        one_row_table = row.kind == "embedding" or "token_type" in row.tensor
        return named and is_vector and not one_row_table and not self.is_offset_gain(row)

    def is_named_norm(self, row: Row) -> bool:
        """A head with one output is a vector too, and passes for a gain."""
        return bool(_NORM.search(row.tensor))

    def is_offset_gain(self, row: Row) -> bool:
        """A norm's, stored less one."""
        return row.tensor in self._offset_gains

    def is_plain_gain(self, row: Row) -> bool:
        """A norm's, which an adapter knows to be stored as it is used."""
        return row.tensor in self._plain_gains

    def is_bias(self, row: Row) -> bool:
        """Not Q's or K's, which the softmax leaves free to stay at zero or to drift far."""
        named = row.tensor.endswith((".bias", ".beta")) and not _SCORES.search(row.role)
        return named and not self.is_matrix(row)

    def is_variance(self, row: Row) -> bool:
        """A batch norm's running one."""
        return row.tensor.endswith(("running_var", "moving_variance"))

    def is_statistic(self, row: Row) -> bool:
        """Gathered from data or computed, and not trained, so of any scale."""
        return bool(_STATISTIC.search(row.tensor))


def _is_embedding(row: Row) -> bool:
    return row.kind == "embedding" or bool(_TABLE.search(row.tensor))


def listed(noun: str, indices: Sequence[int]) -> str:
    if len(indices) == 1:
        return f"{noun} {indices[0]}"
    return f"{len(indices)} {noun}s ({', '.join(map(str, indices[:4]))}{', …' if len(indices) > 4 else ''})"
