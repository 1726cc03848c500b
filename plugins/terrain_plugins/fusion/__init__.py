"""Text-image retrieval on two frozen encoders: the paper's fusion model, its control, and a retriever."""

MODEL_TYPE = "terrain-fusion"


def head_count(width: int) -> int:
    """Of the paper's model: heads of 64, or a single one."""
    return width // 64 if width % 64 == 0 else 1
