"""One model with its data: load it, run it, and keep what its taps saw."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from terrain.algebra.devices import card_failed
from terrain.errors import TerrainError, first_line
from terrain.model.loading import Model, load, locate
from terrain.model.pretrained import Pretrained
from terrain.probing.feeding import Feeder
from terrain.probing.forward_hooks import ForwardHooks
from terrain.probing.samples import Samples
from terrain.probing.tallies import SampleRows, Tallies
from terrain.run.choice import Choices
from terrain.terminal import progress

# A CPU is fastest when a batch's activations stay in its cache. Logits are wider than any layer.
_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384, "logits": 2048}


@dataclass(frozen=True)
class Method:
    """The options that change a probe's numbers."""

    pool: str
    dtype: str
    max_tokens: int


@dataclass
class Seen:
    """What is left of a run, without the model."""

    tallies: list[Tallies]
    rows: list[SampleRows]
    samples: int
    device: str


@dataclass
class Subject:
    """`live` is the caller's own module, which runs where it is. `fed` says what the last run fed it."""

    model: Model
    live: nn.Module | None
    data: Samples | Iterable[object]
    adapter: str | os.PathLike[str] | None = None
    fed: dict[str, object] = field(default_factory=dict)
    _started: bool = False

    @classmethod
    def of(
        cls,
        model: Model,
        given: object,
        data: Samples | Iterable[object],
        adapter: str | os.PathLike[str] | None,
    ) -> Subject:
        """`given` is what the user passed for the model."""
        if model.source is None and not isinstance(given, nn.Module):
            raise TerrainError("a state dict cannot run; pass the module")
        if model.update:
            raise TerrainError(
                f"{model.name} is a low-rank update, and cannot run alone; name it as BASE+LORA"
            )
        model.require_values()
        return cls(model, given if isinstance(given, nn.Module) else None, data, adapter)

    def run(self, metrics: Choices, method: Method, seed: int, device: str) -> Seen:
        name, ablates = self.model.name, any(choice.metric.on == "ablation" for choice in metrics)
        module = self.live if self.live is not None else self._load(method.dtype, device)
        where = next(module.parameters()).device
        on_card = _BATCH_TOKENS["logits" if ablates else "cuda"]
        batch_tokens = _BATCH_TOKENS["cpu"] if where.type == "cpu" else on_card
        feeder = Feeder(name, module, batch_tokens, method.max_tokens, ablates)
        if isinstance(self.data, Samples):
            total = len(self.data.items) * len(feeder.passes(self.data))
            calls = feeder.from_samples(self.data, self._files())
        else:
            if self._started and isinstance(self.data, Iterator):
                raise TerrainError("an iterator's batches cannot be read again on the CPU; pass device='cpu'")
            total, calls, self._started = 0, feeder.from_batches(self.data), True
        # In memory a weight may have another name than in its file, and the same address.
        layout = self.model.layout if self.live is not None else load(module, adapter=self.adapter).layout
        mixed = torch.autocast(where.type, torch.bfloat16, enabled=method.dtype == "bfloat16")
        with ExitStack() as hooks, _evaluating(module), torch.no_grad(), progress(name, total) as advance:
            taps = ForwardHooks(module, layout, metrics, method.pool, seed, hooks)
            if not taps.tallies:
                raise TerrainError(f"{name} has no numbered layers or MLPs for these metrics to tap")
            for call in calls:
                with mixed, _explaining(name):
                    taps.run(call, feeder.predicts_text)
                advance(len(call.samples))
        if not any(tallies.tokens for tallies in taps.tallies):
            raise TerrainError(f"nothing could be measured in {name}: {taps.tallies[-1].undefined}")
        pools = {str(rows.tallies.tap.address.stack): rows.pool for rows in taps.rows}
        self.fed = {"model": name, "tokens": None, "cut": 0, **feeder.counts, "pooling": pools}
        return Seen(taps.tallies, taps.rows, feeder.counts["samples"], str(where))

    def _load(self, dtype: str, device: str) -> nn.Module:
        module = self._files().module(getattr(torch, dtype))
        if dtype == "bfloat16":
            _keep_the_stream_exact(module)
            if device == "cpu" and hasattr(module, "set_attn_implementation"):
                module.set_attn_implementation("eager")  # type: ignore[operator]  # the fused one is slower there
        elif device == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512":
            _multiply_with_onednn(module)
        return module.to(device)

    def _files(self) -> Pretrained:
        if self.model.source:
            return Pretrained(self.model.source)
        if not (origin := getattr(self.live, "name_or_path", None)):
            raise TerrainError(
                f"{self.model.name} was not loaded from files with a tokenizer; give it batches"
            )
        return Pretrained(locate(origin))


def _keep_the_stream_exact(module: nn.Module) -> None:
    """With gains and tables in float32 the residual stream is too, and only the products lose precision."""
    for part in module.modules():
        for parameter in part.parameters(recurse=False):
            is_gain = parameter.ndim == 1 and not isinstance(part, nn.Linear)
            if is_gain or isinstance(part, nn.Embedding):
                parameter.data = parameter.data.float()


def _multiply_with_onednn(module: nn.Module) -> None:
    """For float32 torch calls MKL, which leaves AMD's AVX-512 unused. oneDNN is twice as fast there."""

    def forward(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, weight.shape[1]).to_mkldnn()
        return nn.functional.linear(rows, weight, bias).to_dense().view(*inputs.shape[:-1], len(weight))

    for part in module.modules():
        if type(part) is nn.Linear:
            part.forward = partial(forward, part.weight, part.bias)  # type: ignore[method-assign]


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Without dropout, and without moving a batch norm's statistics. The caller's modes come back."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a model checks its inputs only by using them
        if isinstance(error, TerrainError) or card_failed(error):
            raise
        raise TerrainError(f"{name} does not run on this data ({first_line(error)})") from error
