"""What a released terrain stored opens whole. Never write the files in `stored/` again: add new ones."""

import json
import zlib
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import save_file

import terrain
from terrain_plugins.fusion.batch import Batch
from terrain_plugins.fusion.saving import SavedModel

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("name", ["profile-v1", "comparison-v1"])
def test_a_result_opens_whole(name, command):
    path = STORED / f"{name}.parquet"
    result, plain = terrain.read(path), pq.read_table(path)
    assert result.table.select(plain.column_names).equals(plain)
    summary = terrain.summary(result)
    assert not summary["failures"] and summary["statistics"]
    if result.is_comparison:
        assert summary["verdict"] == "fine-tuned"
    else:
        assert [finding["kind"] for finding in summary["findings"]] == ["dead neurons"]
    assert command("report", path, "--out", "report.html").status == 0


def test_a_result_of_a_later_format_is_refused():
    table = pq.read_table(STORED / "profile-v1.parquet")
    pq.write_table(table.replace_schema_metadata({"terrain": '{"format_version": 99}'}), "later.parquet")
    with pytest.raises(terrain.TerrainError, match="newer terrain"):
        terrain.read("later.parquet")


def waves(name, shape):
    """Stands in for weights and features, which are not kept in the repository."""
    phases = np.arange(np.prod(shape, dtype=int)) ** 1.5 + zlib.crc32(name.encode()) % 100
    return np.sin(phases).reshape(shape)


def scores_of(stored):
    folder = Path(stored["config"]["kind"])
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(stored["config"]))
    (folder / "training-images.json").write_text('["0123"]')
    weights = {
        name: (0.4 * waves(name, shape)).astype(dtype) for name, (dtype, shape) in stored["tensors"].items()
    }
    save_file(weights, folder / "model.safetensors")
    model = SavedModel.load(folder).model
    fields = {"pooled": (5, 2, 8), "tokens.2": (5, 8), "tokens.4": (5, 8)}
    items = [{f: torch.tensor(waves(f"{n}{f}", s)).float() for f, s in fields.items()} for n in range(4)]
    with torch.no_grad():
        return model.score(model.embed_text(Batch.of(items[:2])), model.embed_images(Batch.of(items[2:])))


@pytest.mark.parametrize("kind", ["towers", "transformer", "linear"])
def test_a_fusion_model_still_gives_its_scores(kind):
    stored = json.loads((STORED / "fusion-v1.json").read_text())[kind]
    np.testing.assert_allclose(scores_of(stored), stored["scores"], atol=1e-4)
