"""Hook a running model, and hand what passes each tap to its metrics."""

from contextlib import ExitStack
from functools import cache

import torch
from torch import Tensor, nn

from terrain.measure import Undefined
from terrain.model.layout import Layout
from terrain.probing.activations import Tap
from terrain.probing.feeding import Call
from terrain.probing.places import Block, Neurons, places
from terrain.probing.samples import MOST_PAIRED
from terrain.probing.tallies import SampleRows, Tallies
from terrain.probing.tensors import Masks, Tokens, features_last, first_floats
from terrain.run.choice import Choices

Arguments = tuple[object, ...]


class ForwardHooks:
    """The taps of one model. Its hooks last as long as `hooks` does."""

    def __init__(
        self, model: nn.Module, layout: Layout, metrics: Choices, pool: str, seed: int, hooks: ExitStack
    ) -> None:
        self.tallies: list[Tallies] = []
        self.rows: list[SampleRows] = []
        self._modules = dict(model.named_modules())
        self._metrics, self._seed, self._hooks = metrics, seed, hooks
        self._masks = Masks(model, hooks)
        self._call: Call | None = None  # None while a layer is dropped
        self._ran: dict[Block, Tokens] = {}  # the blocks of this call, in order
        self._ablations: dict[Block, Tallies] = {}
        scopes = {choice.metric.on for choice in metrics}
        neurons, blocks = places(layout)
        for place in neurons if "neurons" in scopes else ():
            self._tap_neurons(place, self._tallies(place, "neurons"))
        for block in blocks if scopes - {"neurons"} else ():
            tallies, rows = self._tallies(block, "residual"), None
            if "layer_pairs" in scopes:
                natural_pool = "first" if block.has_class_token else "mean"
                rows = SampleRows(tallies, natural_pool if pool == "auto" else pool)
                self.rows.append(rows)
            if "ablation" in scopes:
                self._ablations[block] = self._tallies(block, "ablation")
            self._tap_block(block, tallies, rows)

    def run(self, call: Call, predicts_text: bool) -> None:
        self._masks.clear()
        self._call, self._ran = call, {}
        output = call()
        self._call = None
        if self._ablations and self._ran:
            self._ablate(call, output, call.next_tokens() if predicts_text else None)

    def _tallies(self, place: Neurons | Block, scope: str) -> Tallies:
        metrics = [choice for choice in self._metrics if choice.metric.on == scope]
        self.tallies.append(Tallies(Tap(place.address, self._seed), place.name, metrics))
        return self.tallies[-1]

    def _tap_neurons(self, place: Neurons, tallies: Tallies) -> None:
        # PEFT wraps a module in one that adds the update to its result.
        names = (weight.module.removesuffix(".base_layer") for weight in (place.writer, place.reader))
        writer, reader = map(self._modules.get, names)
        # Experts that are stored as one tensor share a module, inside which their neurons cannot be seen.
        if writer is None or reader is None or writer is reader:
            return
        written: list[Tensor] = []
        columns, width = cache(place.columns), place.writer.shape[0]

        def after_writer(module: nn.Module, args: Arguments, output: object) -> None:
            if self._call:
                with tallies.receiving():
                    written[:] = [first_floats(output)]

        def before_reader(module: nn.Module, args: Arguments) -> None:
            if not self._call:
                return
            with tallies.receiving():
                before = values = features_last(first_floats(args), {width}, place.is_convolution)
                if not place.is_convolution:
                    if not written:
                        raise Undefined("the model does not call the module that feeds these neurons")
                    before = features_last(written.pop(), place.writer.stored.shape[:2])
                    if before.shape[-1] != width and (own := columns(before.shape[-1])) is not None:
                        before = before.index_select(-1, torch.as_tensor(own, device=before.device))
                if before.shape != values.shape or values.shape[-1] != width:
                    raise Undefined("its module's output does not have one value for each neuron")
                tallies.add(self._masks.at(place.reader.module).activations(values, before))

        if not place.is_convolution:
            self._hooks.enter_context(writer.register_forward_hook(after_writer))
        self._hooks.enter_context(reader.register_forward_pre_hook(before_reader))

    def _tap_block(self, block: Block, tallies: Tallies, rows: SampleRows | None) -> None:
        if block.name is None or block.name not in self._modules:
            return
        name, entering = block.name, list[Tensor]()

        def before_block(module: nn.Module, args: Arguments, kwargs: dict[str, object]) -> None:
            if self._call:
                with tallies.receiving():
                    entering[:] = [_stream(args, kwargs).clone()]  # some blocks add to it in place

        def after_block(module: nn.Module, args: Arguments, output: object) -> None:
            if not self._call or not entering:
                return
            with tallies.receiving():
                given = entering.pop()
                if block in self._ran:
                    raise Undefined("its module runs more than once in a pass, so it is not one layer")
                before, values = (
                    features_last(stream, block.widths, block.address.kind == "conv")
                    for stream in (given, first_floats(output, like=given))
                )
                tokens = self._ran[block] = self._masks.at(name)
                batch, samples = tokens.activations(values, before), self._call.samples
                tallies.add(batch)
                if rows and min(samples) < MOST_PAIRED:
                    try:
                        if len(values) != len(samples):
                            raise Undefined("its activations do not have a row for each sample")
                        rows.add(samples, tokens.pooled(batch.values, len(samples), rows.pool))
                    except Undefined as reason:
                        rows.fault = str(reason)

        module = self._modules[name]
        self._hooks.enter_context(module.register_forward_pre_hook(before_block, with_kwargs=True))
        self._hooks.enter_context(module.register_forward_hook(after_block))

    def _ablate(self, call: Call, output: object, next_tokens: Tensor | None) -> None:
        """Run the call again without each of its blocks."""
        last_tokens = [*self._ran.values()][-1]
        for block in self._ran:
            tallies, module = self._ablations[block], self._modules[str(block.name)]
            try:
                with ExitStack() as hooks:
                    _bypass(module, hooks)
                    changed = call()
            except Undefined as reason:
                changed = reason
            with tallies.receiving():
                if isinstance(changed, Undefined):
                    raise changed
                before, values = (_result(each) for each in (output, changed))
                tokens = last_tokens if values.ndim == 3 else Tokens(None)
                tallies.add(tokens.activations(values, before, next_tokens))


def _stream(args: Arguments, kwargs: dict[str, object]) -> Tensor:
    return first_floats((args[:1], kwargs.get("hidden_states"), args, kwargs))


def _result(output: object) -> Tensor:
    values = first_floats(output)
    return values.movedim(1, -1) if values.ndim > 3 else values


def _bypass(block: nn.Module, hooks: ExitStack) -> None:
    """The block still runs, since it may return more than the stream, such as a position bias for later ones."""
    entering: list[Tensor] = []

    def before(module: nn.Module, args: Arguments, kwargs: dict[str, object]) -> None:
        entering[:] = [_stream(args, kwargs).clone()]

    def after(module: nn.Module, args: Arguments, output: object) -> object:
        given = entering.pop()
        stream = first_floats(output, like=given)
        if stream.shape != given.shape:
            raise Undefined("it changes the shape of the stream, so it cannot be dropped")
        if output is stream:
            return given
        if not isinstance(output, tuple | list) or hasattr(output, "_fields"):
            raise Undefined("it returns neither a tensor nor a tuple, so it cannot be dropped")
        return tuple(given if part is stream else part for part in output)

    hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
    hooks.enter_context(block.register_forward_hook(after))
