"""A small model of every family, as the config that `terrain.model.building.build` takes.

Sizes differ from one another where they can, so that a transposed or exchanged weight cannot fit by luck.
"""


def transformers(kind, model_type, **settings):
    return {"model_type": model_type, "architectures": [kind], **settings}


def diffusers(kind, **settings):
    return {"_class_name": kind, **settings}


TOKENS = {"vocab_size": 101, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**TOKENS, **LAYERS, "max_position_embeddings": 40}
VISION = {**LAYERS, "image_size": 16, "patch_size": 4}
TOWER = {**VISION, "hidden_size": 48, "num_attention_heads": 3}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 12}
GEMMA = {**DECODER, "query_pre_attn_scalar": 12}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
T5 = {
    **TOKENS,
    "d_model": 32,
    "d_kv": 12,
    "d_ff": 56,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "num_heads": 4,
}
SEQ2SEQ = {
    **TOKENS,
    "d_model": 32,
    "decoder_start_token_id": 1,
    "encoder_layers": 2,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 56,
    "decoder_layers": 3,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 40,
}
QWEN3_5 = {
    **DECODER,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 6,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 10,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
VAE = {
    "block_out_channels": [8, 16, 24],
    "down_block_types": ["DownEncoderBlock2D"] * 3,
    "up_block_types": ["UpDecoderBlock2D"] * 3,
    "layers_per_block": 1,
    "norm_num_groups": 4,
}
UNET = {"layers_per_block": 1, "norm_num_groups": 4, "sample_size": 8, "cross_attention_dim": 20}
JOINT = {
    "num_attention_heads": 4,
    "attention_head_dim": 8,
    "joint_attention_dim": 20,
    "pooled_projection_dim": 12,
    "in_channels": 4,
}
SD3 = {
    **JOINT,
    "num_layers": 3,
    "sample_size": 8,
    "out_channels": 4,
    "caption_projection_dim": 32,
    "pos_embed_max_size": 6,
}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 24], "depths": [2, 1], "num_labels": 5}

SMALL_MODELS = {
    "t5": transformers("T5ForConditionalGeneration", "t5", **T5),
    "t5-gated": transformers("T5ForConditionalGeneration", "t5", **T5, feed_forward_proj="gated-gelu"),
    "bert": transformers("BertForPreTraining", "bert", **TEXT),
    "roberta": transformers("RobertaForMaskedLM", "roberta", **TEXT),
    "distilbert": transformers(
        "DistilBertForMaskedLM", "distilbert", **TOKENS, dim=32, hidden_dim=56, n_layers=2, n_heads=4
    ),
    "clip": transformers("CLIPModel", "clip", text_config=TEXT, vision_config=TOWER, projection_dim=24),
    "clip-text": transformers("CLIPTextModel", "clip_text_model", **TEXT),
    "clip-vision": transformers("CLIPVisionModel", "clip_vision_model", **TOWER),
    "dinov2": transformers("Dinov2Model", "dinov2", **VISION),
    "dinov2-swiglu": transformers(
        "Dinov2WithRegistersModel", "dinov2_with_registers", **VISION, use_swiglu_ffn=True
    ),
    "vit": transformers("ViTForImageClassification", "vit", **VISION, num_labels=5),
    "t5gemma2": transformers(
        "T5Gemma2ForConditionalGeneration",
        "t5gemma2",
        encoder={
            "text_config": GEMMA,
            "vision_config": {**TOWER, "vision_use_head": False},
            "mm_tokens_per_image": 4,
            "boi_token_index": 97,
            "eoi_token_index": 98,
            "image_token_index": 99,
        },
        decoder=GEMMA,
        image_token_index=99,
    ),
    "gpt2": transformers("GPT2LMHeadModel", "gpt2", **TOKENS, n_embd=32, n_layer=2, n_head=4, n_positions=40),
    "llama": transformers("LlamaForCausalLM", "llama", **DECODER, attention_bias=True),
    "mistral": transformers("MistralForCausalLM", "mistral", **DECODER),
    "qwen2": transformers("Qwen2ForCausalLM", "qwen2", **DECODER, tie_word_embeddings=True),
    "qwen3": transformers("Qwen3ForCausalLM", "qwen3", **DECODER),
    "gemma": transformers("GemmaForCausalLM", "gemma", **DECODER),
    "gemma3": transformers("Gemma3ForCausalLM", "gemma3_text", **GEMMA),
    "smollm3": transformers("SmolLM3ForCausalLM", "smollm3", **DECODER),
    "phi3": transformers("Phi3ForCausalLM", "phi3", **TEXT, num_key_value_heads=2),
    "mixtral": transformers("MixtralForCausalLM", "mixtral", **DECODER, num_local_experts=3),
    "qwen2-moe": transformers(
        "Qwen2MoeForCausalLM", "qwen2_moe", **DECODER, **EXPERTS, shared_expert_intermediate_size=28
    ),
    "qwen3_5": transformers(
        "Qwen3_5ForConditionalGeneration",
        "qwen3_5",
        text_config=QWEN3_5,
        vision_config={
            "depth": 2,
            "hidden_size": 48,
            "intermediate_size": 40,
            "num_heads": 3,
            "patch_size": 4,
            "out_hidden_size": 32,
            "num_position_embeddings": 16,
        },
    ),
    "bart": transformers("BartForConditionalGeneration", "bart", **SEQ2SEQ, max_position_embeddings=40),
    "whisper": transformers(
        "WhisperForConditionalGeneration",
        "whisper",
        **SEQ2SEQ,
        num_mel_bins=10,
        max_source_positions=12,
        max_target_positions=40,
    ),
    "resnet": transformers("ResNetForImageClassification", "resnet", **RESNET),
    "resnet-basic": transformers("ResNetForImageClassification", "resnet", **RESNET, layer_type="basic"),
    "unet-sd15": diffusers(
        "UNet2DConditionModel",
        **UNET,
        block_out_channels=[16, 32],
        down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
        up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
        attention_head_dim=2,
    ),
    "unet-sdxl": diffusers(
        "UNet2DConditionModel",
        **UNET,
        block_out_channels=[8, 16, 32],
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
        attention_head_dim=[1, 2, 4],
        transformer_layers_per_block=[1, 1, 2],
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=36,
    ),
    "vae": diffusers("AutoencoderKL", **VAE),
    "vae-flux1": diffusers("AutoencoderKL", **VAE, use_quant_conv=False, use_post_quant_conv=False),
    "vae-flux2": diffusers("AutoencoderKLFlux2", **VAE, latent_channels=4),
    "flux": diffusers(
        "FluxTransformer2DModel",
        **JOINT,
        num_layers=2,
        num_single_layers=2,
        axes_dims_rope=[2, 2, 4],
        guidance_embeds=True,
    ),
    "sd3": diffusers("SD3Transformer2DModel", **SD3),
    "sd3.5": diffusers("SD3Transformer2DModel", **SD3, qk_norm="rms_norm", dual_attention_layers=[0]),
}
