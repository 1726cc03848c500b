"""Made-up inputs for a model of transformers or diffusers, chosen by the names of its arguments."""

from collections.abc import Callable

import torch

from terrain.aliases import JsonValue
from terrain.signatures import parameters_of

Setting = Callable[..., JsonValue]  # gives the first of some keys that the config has
Makers = dict[str, Callable[[], object]]  # by the name of the argument that each makes

TOKENS = 12
_TEXT_WIDTHS = (
    *("joint_attention_dim", "caption_channels", "encoder_hid_dim"),
    *("text_dim", "text_embed_dim", "cross_attention_dim"),
)
_SECTIONS = "text_config", "vision_config", "backbone_config", "encoder_config", "encoder"


def inputs(module: torch.nn.Module) -> dict[str, object]:
    """A batch of one. Of the optional inputs, only those are given that make more of the attention run."""
    parameters = parameters_of(module.forward)
    config = module.config

    def setting(*keys: str, default: JsonValue = None) -> JsonValue:
        sections = [config, *(getattr(config, name, None) for name in _SECTIONS)]
        values = (getattr(section, key, None) for section in sections for key in keys)
        return next(filter(None, values), default)

    if main_input := getattr(module, "main_input_name", None):
        makers = _for_transformers(setting)
        wanted = {main_input, "decoder_input_ids", "bbox"}
        if setting("add_cross_attention") or "query_embeds" in parameters:
            wanted.add("encoder_hidden_states")
        if main_input not in parameters:
            wanted |= {"pixel_values", "input_features", "input_values"}
        if "grid_thw" in parameters:
            wanted = {"hidden_states", "grid_thw"}
    else:
        makers = _for_diffusers(
            setting,
            packed="img_ids" in parameters or "img_shapes" in parameters,
            video="3D" in type(module).__name__,
        )
        wanted = set(makers)
    wanted |= {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
    return {name: makers[name]() for name in parameters if name in wanted and name in makers}


def _for_transformers(setting: Setting) -> Makers:
    def words(count: int) -> torch.Tensor:
        return 3 + torch.randperm(min(setting("vocab_size", default=32), 100) - 3)[None, :count]

    def picture() -> torch.Tensor:
        size = setting("image_size", default=64)
        frames = [setting("num_frames")] if setting("num_frames") else []
        sides = [size] * 2 if type(size) is int else size
        return torch.randn(1, *frames, setting("num_channels", default=3), *sides)

    def spectrogram() -> torch.Tensor:
        if positions := setting("max_source_positions"):
            return torch.randn(1, setting("num_mel_bins"), 2 * positions)
        return torch.randn(1, 96, setting("num_mel_bins", "feature_projection_input_dim", "input_dim"))

    def patches() -> torch.Tensor:
        values = setting("in_channels", default=3) * setting("temporal_patch_size", default=1)
        return torch.randn(16, values * setting("patch_size") ** 2)

    return {
        "input_ids": lambda: words(TOKENS),
        "decoder_input_ids": lambda: words(TOKENS - 2),
        "encoder_hidden_states": lambda: torch.randn(
            1, TOKENS + 2, setting("encoder_hidden_size", "hidden_size")
        ),
        "bbox": lambda: torch.zeros(1, TOKENS, 4, dtype=torch.long),
        "query_embeds": lambda: torch.randn(1, TOKENS, setting("hidden_size")),
        "pixel_values": picture,
        "input_values": lambda: torch.randn(1, 4000),
        "input_features": spectrogram,
        "hidden_states": patches,
        "grid_thw": lambda: torch.tensor([[1, 4, 4]]),
    }


def _for_diffusers(setting: Setting, packed: bool, video: bool) -> Makers:
    """`packed` says that the model takes an image as a sequence of patches."""
    channels = setting("in_channels", default=4)
    side = 2 ** (1 + len(setting("block_out_channels", default=[0, 0])))
    text = setting(*_TEXT_WIDTHS)
    axes = len(setting("axes_dims_rope", default=[0, 0, 0]))

    def image() -> torch.Tensor:
        frames = [1] if video else []
        return torch.randn(1, 16, channels) if packed else torch.randn(1, channels, *frames, side, side)

    def conditions() -> dict[str, torch.Tensor] | None:
        if not (step := setting("addition_time_embed_dim")):
            return None
        rest = setting("projection_class_embeddings_input_dim") - step
        return {"time_ids": torch.ones(1, 1), "text_embeds": torch.randn(1, rest)}

    return {
        "sample": image,
        "hidden_states": image,
        "timestep": lambda: torch.ones(1),
        "guidance": lambda: torch.ones(1) if setting("guidance_embeds") else None,
        "class_labels": lambda: torch.zeros(1, dtype=torch.long) if setting("num_embeds_ada_norm") else None,
        "encoder_hidden_states": lambda: torch.randn(1, TOKENS, text) if text else None,
        "pooled_projections": lambda: torch.randn(1, setting("pooled_projection_dim")),
        "img_ids": lambda: torch.zeros(16, axes),
        "img_shapes": lambda: [[(1, 4, 4)]],
        "txt_ids": lambda: torch.zeros(TOKENS, axes),
        "added_cond_kwargs": conditions,
    }
