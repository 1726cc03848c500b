"""Turn the libraries' state dicts into the layouts of the models' original code."""

import re

import torch

from adapters.support import fused, renamed

UNET_RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}


def starts(**names):
    """Rules that replace the start of a key, written as new=old with __ for a dot."""
    return [(rf"^{re.escape(old)}\.", new.replace("__", ".") + ".") for new, old in names.items()]


def ldm_unet(unet):
    """LDM numbers each resnet, with the transformer and the upsampler that follow it, along its path."""
    places, step = {}, unet.config.layers_per_block + 1
    for level in range(len(unet.down_blocks)):
        down, up = f"down_blocks.{level}", f"up_blocks.{level}"
        for index in range(step):
            number = level * step + index
            for slot, kind in enumerate(("resnets", "attentions")):
                places[f"{down}.{kind}.{index}"] = f"input_blocks.{number + 1}.{slot}"
                places[f"{up}.{kind}.{index}"] = f"output_blocks.{number}.{slot}"
        places[f"{down}.downsamplers.0.conv"] = f"input_blocks.{number + 1}.0.op"
        places[f"{up}.upsamplers.0"] = (
            f"output_blocks.{number}.{1 + hasattr(unet.up_blocks[level], 'attentions')}"
        )
    for slot, part in enumerate(("resnets.0", "attentions.0", "resnets.1")):
        places[f"mid_block.{part}"] = f"middle_block.{slot}"
    return renamed(
        unet.state_dict(),
        *((rf"(resnets\.\d+)\.{old}\.", rf"\1.{new}.") for old, new in UNET_RESNET.items()),
        *starts(**{new: old for old, new in places.items()}),
        *starts(input_blocks__0__0="conv_in", out__0="conv_norm_out", out__2="conv_out"),
        *starts(time_embed__0="time_embedding.linear_1", time_embed__2="time_embedding.linear_2"),
        *starts(label_emb__0__0="add_embedding.linear_1", label_emb__0__2="add_embedding.linear_2"),
    )


def ldm_vae(vae):
    last = len(vae.decoder.up_blocks) - 1
    tensors = renamed(
        vae.state_dict(),
        (r"up_blocks\.(\d+)", lambda match: f"up.{last - int(match[1])}"),
        (r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        ("down_blocks", "down"),
        ("resnets", "block"),
        (r"samplers\.0", "sample"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
        ("group_norm", "norm"),
        (r"to_out\.0", "proj_out"),
        (r"\.to_", "."),
    )
    return {key: value[..., None, None] if value.ndim == 2 else value for key, value in tensors.items()}


def legacy_vae(vae):
    return renamed(
        vae.state_dict(), ("to_q", "query"), ("to_k", "key"), ("to_v", "value"), (r"to_out\.0", "proj_attn")
    )


def open_clip(tensors):
    for kind in ("weight", "bias"):
        tensors = fused(tensors, [f"{role}_proj.{kind}" for role in "qkv"], f"in_proj_{kind}")
    return renamed(
        {key: value.T if key.endswith("_projection.weight") else value for key, value in tensors.items()},
        (r"^text_model\.", ""),
        (r"^vision_model", "visual"),
        (r"encoder\.layers", "transformer.resblocks"),
        ("self_attn", "attn"),
        (r"layer_norm(\d)", r"ln_\1"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
        (r"embeddings\.", ""),
        (r"position_embedding\.weight", "positional_embedding"),
        ("patch_embedding", "conv1"),
        ("pre_layrnorm", "ln_pre"),
        ("post_layernorm", "ln_post"),
        ("final_layer_norm", "ln_final"),
        (r"visual_projection\.weight", "visual.proj"),
        (r"text_projection\.weight", "text_projection"),
    )


def timm_vit(model):
    # Older releases of transformers hold DINOv2 under its stored names.
    older = [
        (rf"attention\.attention\.{role}", f"attention.{role[0]}_proj") for role in ("query", "key", "value")
    ]
    older += [(r"attention\.output\.dense", "attention.o_proj"), ("weights_in", "w12"), ("weights_out", "w3")]
    tensors = fused(renamed(model.state_dict(), *older), ["q_proj", "k_proj", "v_proj"], "qkv")
    return renamed(
        fused(tensors, ["gate_proj", "up_proj"], "w12"),
        (r"^vit\.", ""),
        (r"^(encoder\.layer|layers)", "blocks"),
        ("attention", "attn"),
        ("o_proj", "proj"),
        ("down_proj", "w3"),
        ("layernorm_before", "norm1"),
        ("layernorm_after", "norm2"),
        (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
        (r"^embeddings\.", ""),
        (r"patch_embeddings\.projection", "patch_embed.proj"),
        ("position_embeddings", "pos_embed"),
        *starts(norm="layernorm", head="classifier"),
    )


def timm_resnet(model):
    names = {"convolution": "conv", "normalization": "bn"}
    return renamed(
        model.state_dict(),
        (r"resnet\.embedder\.embedder", "layer.0"),
        (r"resnet\.encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
        (r"layer\.(\d)\.(convolution|normalization)", lambda match: f"{names[match[2]]}{int(match[1]) + 1}"),
        (r"shortcut\.convolution", "downsample.0"),
        (r"shortcut\.normalization", "downsample.1"),
        (r"classifier\.1", "fc"),
    )


def _joined_streams(model):
    tensors = fused(model.state_dict(), ["to_q", "to_k", "to_v"], "qkv")
    return fused(tensors, ["add_q_proj", "add_k_proj", "add_v_proj"], "added_qkv")


def bfl_flux(model):
    """The names and shapes. The halves of the last modulation are left in diffusers' order."""
    tensors = _joined_streams(model)
    for key in [key for key in tensors if "proj_mlp" in key]:
        parts = tensors.pop(key.replace("proj_mlp", "attn.qkv")), tensors.pop(key)
        tensors[key.replace("proj_mlp", "linear1")] = torch.cat(parts)
    return renamed(
        tensors,
        (r"^single_transformer_blocks(\.\d+)\.attn", r"single_blocks\1"),
        (r"^single_transformer_blocks(\.\d+)\.proj_out", r"single_blocks\1.linear2"),
        (r"^single_transformer_blocks(\.\d+)\.norm\.linear", r"single_blocks\1.modulation.lin"),
        *starts(single_blocks="single_transformer_blocks", double_blocks="transformer_blocks"),
        (r"\.attn\.(norm_)?added_", r".txt_attn.\1"),
        (r"\.attn\.to_add_out", ".txt_attn.proj"),
        (r"\.attn\.", ".img_attn."),
        (r"to_out\.0", "proj"),
        (r"norm_q\.weight", "norm.query_norm.scale"),
        (r"norm_k\.weight", "norm.key_norm.scale"),
        (r"ff_context\.net\.(\d)(\.proj)?", r"txt_mlp.\1"),
        (r"ff\.net\.(\d)(\.proj)?", r"img_mlp.\1"),
        (r"norm1_context\.linear", "txt_mod.lin"),
        (r"norm1\.linear", "img_mod.lin"),
        (r"^time_text_embed\.", ""),
        *starts(time_in="timestep_embedder", vector_in="text_embedder", guidance_in="guidance_embedder"),
        ("linear_1", "in_layer"),
        ("linear_2", "out_layer"),
        *starts(txt_in="context_embedder", img_in="x_embedder", final_layer__linear="proj_out"),
        *starts(final_layer__adaLN_modulation__1="norm_out.linear"),
    )


def stability_sd3(model):
    """The names and shapes. The halves of the closing modulations are left in diffusers' order."""
    return renamed(
        _joined_streams(model),
        (r"\.attn\.(norm_)?added_", r".context_block.attn.\1"),
        (r"\.attn\.to_add_out", ".context_block.attn.proj"),
        (r"\.(ff|norm1)_context", r".context_block.\1"),
        (r"^transformer_blocks(\.\d+)\.(?!context_block)", r"joint_blocks\1.x_block."),
        (r"to_out\.0", "proj"),
        (r"norm_([qk])", r"ln_\1"),
        (r"ff\.net\.0\.proj", "mlp.fc1"),
        (r"ff\.net\.2", "mlp.fc2"),
        (r"norm1\.linear", "adaLN_modulation.1"),
        (r"^time_text_embed\.|^pos_embed\.(?=pos_embed)", ""),
        ("linear_1", "mlp.0"),
        ("linear_2", "mlp.2"),
        *starts(t_embedder="timestep_embedder", y_embedder="text_embedder", x_embedder="pos_embed"),
        *starts(joint_blocks="transformer_blocks", final_layer__linear="proj_out"),
        *starts(final_layer__adaLN_modulation__1="norm_out.linear"),
    )
