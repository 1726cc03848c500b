"""An adapter is held against a module that no library has."""

import pytest
import torch
from torch import nn

from terrain import adapter, kit

WIDTH, HEADS = 24, 3
TOKENS = torch.arange(12)[None]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.n1, self.n2 = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.kqv, self.put = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.a, self.b = nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)

    def forward(self, x):
        k, q, v = self.kqv(self.n1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.put(mixed.transpose(1, 2).flatten(2))
        return x + self.b(self.a(self.n2(x)).relu())


class Net(nn.Module):
    def __init__(self, example=TOKENS):
        super().__init__()
        self.example_input_array = example
        self.emb, self.blocks = nn.Embedding(50, WIDTH), nn.Sequential(Block(), Block())
        self.last, self.out = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 50)

    def forward(self, tokens):
        return self.out(self.last(self.blocks(self.emb(tokens))))


def draft(order="kqv", kind="rms", norms=("n1", "n2"), last="rms", heads=HEADS):
    @adapter()
    def own(model):
        for layer in model.layers("decoder", "blocks"):
            parts = dict(zip(order, layer["kqv"].weight.split(3), strict=True))
            sites = layer.attention(**parts, o="put", heads=heads), layer.mlp(up="a", down="b")
            yield from layer.pre_norm(kind, *sites, norm1=norms[0], norm2=norms[1])
        yield from model.at("decoder").ends(last, token="emb", norm="last", head="out")

    return own


@pytest.mark.parametrize("example", [TOKENS, (TOKENS,), {"tokens": TOKENS}])
def test_a_right_adapter_passes_and_the_module_is_left_alone(example):
    net = Net(example).to(torch.bfloat16)
    before = {key: value.clone() for key, value in net.state_dict().items()}
    report = kit.check(draft(), net)
    report.require("attention", "orientation", "wiring")
    assert report[-1].message == "13 matrices have the module's own norms on both sides"
    assert net.training and all(torch.equal(before[key], value) for key, value in net.state_dict().items())


@pytest.mark.parametrize(
    ("fault", "check", "advice"),
    [
        ({"order": "qkv"}, "attention", "Swap q and k"),
        ({"heads": 2}, "attention", "the module has 3 heads"),
        ({"kind": "layer"}, "wiring", "which is an RMSNorm"),
        ({"norms": ("n2", "n1")}, "wiring", "reads blocks.0.n1, and not"),
        ({"last": "rms+1"}, "wiring", "decoder embedding head"),
    ],
)
def test_a_wrong_adapter_fails(fault, check, advice):
    [failure] = kit.check(draft(**fault), Net()).failures
    assert failure.check == check and advice in failure.message


@pytest.mark.parametrize(
    ("net", "reason"),
    [(Net(None), "example_input_array"), (Net(TOKENS + 50), "does not run"), (Net().to("meta"), "copied")],
)
def test_a_module_that_cannot_run_is_not_passed(net, reason):
    with pytest.raises(AssertionError, match=f"wiring not checked.*{reason}"):
        kit.check(draft(), net).require("wiring")


def test_a_forward_may_be_annotated_with_a_name_that_only_type_checkers_import():
    class SpareAttention(Block):
        def forward(self, x: Unimported):  # noqa: F821
            return super().forward(x)

    net = Net()
    net.spare = SpareAttention()  # the example does not reach it, so it is run by its signature
    assert [outcome.status for outcome in kit.check(draft(), net)[-3:]] == ["passed"] * 3
