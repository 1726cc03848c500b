"""Run a library's model on a random input, and record what it multiplies and what it attends with."""

import copy
from dataclasses import dataclass
from functools import cache

import torch
from torch.nn import functional

from adapters.support import small

TOKENS = 7
HEAD_NORMS = ("q_norm", "k_norm", "norm_q", "norm_k", "norm_added_q", "norm_added_k")
CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)


@dataclass
class Product:
    """A linear layer's input and output, with a row for each token."""

    x: torch.Tensor
    y: torch.Tensor


@dataclass
class Softmax:
    """Attention's operands and result, each `[heads, tokens, head size]`, and how many products came before."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: torch.Tensor
    time: int


class Recording(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.products, self.softmaxes, self.kernels, self.tables = [], [], [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function in (functional.linear, torch.addmm):
            x = args[function is torch.addmm]
            self.products.append(Product(*(t.reshape(-1, t.shape[-1]).clone() for t in (x, result))))
        elif function is functional.scaled_dot_product_attention:
            q, k, v = (t[0] for t in args[:3] or (kwargs["query"], kwargs["key"], kwargs["value"]))
            if kwargs.get("enable_gqa"):  # the grouping that torch defines
                k, v = (t.repeat_interleave(len(q) // len(t), dim=0) for t in (k, v))
            self.softmaxes.append(Softmax(q, k, v, result[0].clone(), len(self.products)))
        elif function in CONVOLUTIONS:
            self.kernels.append(args[1] if len(args) > 1 else kwargs["weight"])
        elif function is functional.embedding:
            self.tables.append(args[1])
        return result


def plain_copy(name):
    """The model without rotary embeddings and norms of Q and K, which act after the projections."""
    model = copy.deepcopy(small(name))
    for path, module in model.named_modules():
        if path.endswith(HEAD_NORMS):
            module.register_forward_hook(lambda module, inputs, output: inputs[0])
        elif path.endswith(("rotary_emb", "rotary_pos_emb")):
            module.register_forward_hook(lambda module, inputs, out: (out[0] * 0 + 1, out[1] * 0))
        if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
            config._attn_implementation, config._experts_implementation = "sdpa", "eager"
    return model


def run(name, model):
    torch.manual_seed(0)
    ids, reply = torch.randint(3, 90, (1, TOKENS)), torch.randint(3, 90, (1, TOKENS - 2))
    image, text, time = torch.randn(1, 3, 16, 16), torch.randn(1, TOKENS, 20), torch.ones(1)
    family = name.replace(".", "-").partition("-")[0]
    if family == "unet":
        added = {"text_embeds": torch.randn(1, 12), "time_ids": torch.randn(1, 6)}
        model(torch.randn(1, 4, 8, 8), time, text, added_cond_kwargs=added)
    elif family == "flux":
        places = torch.zeros(9, 3), torch.zeros(TOKENS, 3)  # no rotation
        model(torch.randn(1, 9, 4), text, torch.randn(1, 12), time, *places, guidance=time)
    elif family == "sd3":
        model(torch.randn(1, 4, 8, 8), text, torch.randn(1, 12), time)
    elif family in ("vae", "vit", "dinov2", "resnet") or name == "clip-vision":
        model(image)
    elif name == "clip":
        model(ids, image)
    elif family == "whisper":
        model(torch.randn(1, 10, 24), decoder_input_ids=reply)
    elif family in ("t5", "bart", "t5gemma2"):
        model(ids, decoder_input_ids=reply)
    else:
        model(ids)
    if name == "t5gemma2":
        model.model.encoder.vision_tower(image)
    elif name == "qwen3_5":
        model.model.visual(torch.randn(16, 3 * 2 * 4 * 4), torch.tensor([[1, 4, 4]]))


@cache
def recorded(name):
    model = plain_copy(name)
    with torch.no_grad(), Recording() as recording:
        run(name, model)
    return recording
