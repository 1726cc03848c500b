import json

import pytest
import torch
from safetensors.torch import save_file

import terrain
from support import gaussian

W = torch.from_numpy(gaussian(200, 160))
FP8 = torch.float8_e4m3fn


def spectrum(path):
    result = terrain.profile(path, metrics="spectrum")
    [row] = result.rows("spectrum", "singular_values")
    return torch.tensor(result.values(row), dtype=torch.float64)


def in_blocks(scale, size):
    return scale.repeat_interleave(size, 0)[:200].repeat_interleave(size, 1)[:, :160]


@pytest.mark.parametrize(
    ("name", "shape", "spread"),
    [
        ("weight_scale", (), lambda s: s),
        ("scale_weight", (1,), lambda s: s),
        ("weight_scale", (200, 1), lambda s: s),
        ("weight_scale", (200,), lambda s: s[:, None]),
        ("weight_scale_inv", (2, 2), lambda s: in_blocks(s, 128)),
    ],
)
def test_fp8_is_multiplied_by_its_scales(name, shape, spread):
    codes, scale = W.to(FP8), 0.5 + torch.rand(shape, generator=torch.Generator().manual_seed(0))
    save_file({"x.weight": codes, f"x.{name}": scale, "x.input_scale": torch.ones(1)}, "fp8.safetensors")
    expected = torch.linalg.svdvals(codes.double() * spread(scale))
    torch.testing.assert_close(spectrum("fp8.safetensors"), expected, rtol=1e-5, atol=0)


def test_fp8_without_scales_is_read_as_it_is_unless_the_config_promises_some(tmp_path, command):
    save_file({"x.weight": W.to(FP8)}, "model.safetensors")
    torch.testing.assert_close(spectrum(tmp_path), torch.linalg.svdvals(W.to(FP8).double()))
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "fp8"}}))
    assert "scale is missing" in command("profile", tmp_path).complaint


@pytest.mark.parametrize(
    ("named", "parts"),
    [
        ("bitsandbytes 4-bit", {"weight": torch.uint8, "weight.absmax": torch.float32}),
        ("bitsandbytes 8-bit", {"weight": torch.int8, "SCB": torch.float32}),
        ("GPTQ or AWQ", {"qweight": torch.int32, "qzeros": torch.int32, "scales": torch.float16}),
        ("compressed-tensors", {"weight_packed": torch.int32, "weight_scale": torch.float16}),
        ("MLX", {"weight": torch.uint32, "scales": torch.float16, "biases": torch.float16}),
        ("int8 codes", {"weight": torch.int8}),
    ],
)
def test_other_codes_are_refused_by_name(named, parts, command):
    save_file({f"x.{name}": torch.ones(8, 8).to(dtype) for name, dtype in parts.items()}, "q.safetensors")
    assert named in command("profile", "q.safetensors").complaint


def test_an_integer_buffer_is_skipped_with_a_reason():
    save_file({"x.weight": W, "position_ids": torch.arange(8)[None]}, "m.safetensors")
    assert terrain.inspect("m.safetensors").layout.skipped == {"position_ids": "int64 buffer"}


def test_weight_normalisation_is_folded_in():
    conv = torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(6, 8, 5), dim=2)
    conv.parametrizations.weight.original0.data *= torch.arange(1.0, 6)
    save_file({f"conv.{name}": t for name, t in conv.state_dict().items()}, "m.safetensors")
    expected = torch.linalg.svdvals(conv.weight.detach().double().flatten(1))
    torch.testing.assert_close(spectrum("m.safetensors"), expected, rtol=1e-5, atol=0)
