"""Text-image retrieval on two frozen encoders: the paper's fusion model, its control, and a retriever."""

MODEL_TYPE = "terrain-fusion"
