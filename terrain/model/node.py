"""The sites that an adapter makes from the tree of tensor names."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from terrain.model.branch import Branch
from terrain.model.branch import Context as Context
from terrain.model.branch import Tree as Tree
from terrain.model.branch import is_number as is_number
from terrain.model.layer_norms import ON_STREAM, OWN, Layer, NormKind, between, norm_of
from terrain.model.sites import Incomplete, Mismatch, Site, Weight
from terrain.model.spaces import Norm, Space, Wiring, WiringFields

type Part = str | Node | Weight
_ABSENT = Weight("")


@dataclass(frozen=True)
class Node(Branch):
    """A module of the checkpoint, and the ways to describe its weights. A role takes a name, node or weight.

    Example:
        layer["attn"].attention("q_proj", "k_proj", "v_proj", "o_proj")
    """

    # Sites

    def attention(
        self,
        q: Part,
        k: Part,
        v: Part,
        o: Part,
        *,
        heads: int | None = None,
        cross: bool = False,
        inferred: bool = False,
    ) -> Site:
        """An attention block. `heads` counts only if neither the user nor the config gave a number.

        `inferred` says that `heads` is that of a published model, and was not read from this one.
        """
        site = self._site("cross_attention" if cross else "attention", {"q": q, "k": k, "v": v, "o": o})
        if any(len(weight.shape) != 2 for weight in site.weights.values()):
            raise Mismatch(f"the attention weights in {self.path} are not all matrices")
        source = Space("context") if cross else self.stream
        prefix = "cross " if cross else ""
        scores, values = self.space("head", f"{prefix}qk"), self.space("head", f"{prefix}vo")
        site = site.wire("q", reads=self.stream, writes=scores).wire("k", reads=source, writes=scores)
        site = site.wire("v", reads=source, writes=values).wire("o", reads=values, writes=self.stream)
        if not site.is_block:
            if site.weights and not self.context.partial:
                raise Incomplete(f"{self.path} has only {', '.join(site.weights)} of q, k, v and o")
            return site
        (rows, width), (k_rows, _), (v_rows, _), (_, o_columns) = (w.shape for w in site.weights.values())
        if rows % k_rows or o_columns != v_rows * (rows // k_rows):
            shapes = ", ".join(f"{role} {list(weight.shape)}" for role, weight in site.weights.items())
            raise Mismatch(f"the attention weights in {self.path} do not fit together: {shapes}")
        if self._width:
            self.expect(self._width, width)
        if self.heads:
            heads, inferred = self.heads, False
        elif not heads:
            heads, inferred = self._known.get(width), True
        if heads and (rows % heads or k_rows % (rows // heads) or o_columns % heads):
            self.context.conflicts.append(f"{heads} heads do not divide the {rows} query rows of {self.path}")
            heads = None
        return replace(site, heads=heads, heads_inferred=inferred and bool(heads))

    def projections(self, writers: Collection[str] | None = None, /, **roles: Part) -> Site:
        """Attention weights outside a block of q, k, v and o, such as a gate. They are measured one by one.

        With `writers`, the roles that it lists write the residual stream, and all the others read it.
        """
        site = self._site("attention", roles)
        if writers is None:
            return site.wire("o", writes=self.stream)
        for role in roles:
            side: WiringFields = {"writes": self.stream} if role in writers else {"reads": self.stream}
            site = site.wire(role, **side)
        return site

    def mlp(self, expert: int | None = None, *, prefix: str = "", **roles: Part) -> Site:
        """Feed-forward weights: `up`, `down`, `gate` where the MLP is gated, and a mixture's `router`.

        `prefix` goes before each role, for a second MLP in one layer such as a shared expert.
        """
        neurons = self.space("neurons", prefix.rstrip("_") if expert is None else f"{prefix}expert {expert}")
        site = self._site("mlp", roles).wire("router", reads=self.stream)
        site = site.wire("up", reads=self.stream, writes=neurons)
        site = site.wire("gate", reads=self.stream, writes=neurons)
        site = site.wire("down", reads=neurons, writes=self.stream)
        return replace(site, expert=expert, weights={prefix + role: w for role, w in site.weights.items()})

    def conv(self, **roles: Part) -> Site:
        """Convolutions, each `[out, in, *kernel]`. A `patch` turns pixels into the residual stream."""
        return self._site("conv", roles).wire("patch", reads=Space("pixels"), writes=self.stream)

    def embedding(self, **roles: Part) -> Site:
        """Tables with a row for each item: `token`, `position`, `head` and the like."""
        site = self._site("embedding", roles).wire("head", reads=self.stream, writes=Space("tokens"))
        site = site.wire("token", reads=Space("tokens"), writes=self.stream, lookup=True)
        site = site.wire("type", writes=self.stream, lookup=True)
        return site.wire("position", reads=Space("positions", self.stack), writes=self.stream, lookup=True)

    def other(self, **roles: Part) -> Site:
        """Any other matrix, or a norm, that should have the same address in every layout."""
        return self._site("other", roles)

    def tokens(self, **roles: Part) -> Site:
        """Learned vectors that join the residual stream, such as a class token or registers."""
        site = self.other(**roles)
        for role in roles:
            site = site.wire(role, writes=self.stream, lookup=True)
        return site

    def skip(self, reason: str, *parts: Part) -> Site:
        """Tensors that are not weights, such as a causal mask."""
        return replace(self._site("other", {str(i): part for i, part in enumerate(parts)}), skip=reason)

    # Whole layers

    def pre_norm(
        self, kind: NormKind | None, *sites: Site, memory: Part | None = None, **norms: Part | None
    ) -> Iterator[Site]:
        """A layer in which each block reads the stream through its own norm, and adds its result to it.

        Args:
            kind: "layer" or "rms", with "+1" if the model adds 1 to the stored gains. None if unknown.
            sites: The layer's attention and MLP sites.
            memory: The norm that ends the stack which cross-attention reads, placed with `at`.
            norms: `norm1`, `cross_attention_norm` and `norm2` belong to the attention, the cross-attention and
                the MLP. `q_norm` and `k_norm` act on the heads. `post_norm1` and `post_norm2` act on a
                block's result, and `scale1` and `scale2` multiply it. None is a norm without a gain.

        Yields:
            The sites with their norms, and a site for the gains.
        """
        layer = self._layer(kind, norms, memory)
        yield from layer.connect(sites, {block: layer.own(block) for block in OWN})
        yield self._gains(norms)

    def parallel(self, kind: NormKind | None, *sites: Site, **norms: Part | None) -> Iterator[Site]:
        """A layer whose attention and MLP read the same stream, through `norm1` unless there is a `norm2`."""
        layer = self._layer(kind, norms)
        shared = layer.own("attention")
        yield from layer.connect(sites, {"attention": shared, "mlp": layer.own("mlp") or shared})
        yield self._gains(norms)

    def post_norm(
        self,
        kind: NormKind | None,
        *sites: Site,
        first: Part | None,
        memory: Part | None = None,
        **norms: Part | None,
    ) -> Iterator[Site]:
        """A layer in which each block's norm follows it, and so feeds the next block.

        `first` is the norm that feeds layer 0, or None if it reads the stream as it is. `norm2` has to be a
        name, since it is looked up in the layer before too. The rest is as for `pre_norm`.
        """
        layer, last = self._layer(kind, norms, memory, on_stream=True), norms.get("norm2")
        if self._previous is not None:
            gain = self._with(tree=self._previous)[last].weight if isinstance(last, str) else _ABSENT
            feeding = norm_of(layer.kind, gain, on_stream=True)
        else:
            feeding = Norm() if first is None else norm_of(layer.kind, self._weight(first), on_stream=True)
        inputs = {}
        for block in OWN:
            if any(site.kind == block and site.weights for site in sites):
                inputs[block] = feeding
                feeding = layer.own(block, on_stream=True)
        yield from layer.connect(sites, inputs)
        yield self._gains(norms)

    def ends(
        self,
        kind: NormKind | None,
        *,
        first_norm: Part = _ABSENT,
        norm: Part | None = _ABSENT,
        patch: Part = _ABSENT,
        shared: Part = _ABSENT,
        post_norm: bool = False,
        **tables: Part,
    ) -> Iterator[Site]:
        """What stands before and after a stack's layers.

        Args:
            kind: As for `pre_norm`.
            first_norm: The norm on the sum of the tables, if there is one.
            norm: The norm after the last layer.
            patch: The convolution that turns pixels into the stream.
            shared: A token table that this stack uses, though it has its address in another.
            post_norm: The layers are built by `post_norm`. Layer 0 then folds `first_norm`, and `norm` is
                the last layer's own, which has its address already.
            tables: As for `embedding`. Name `head` only if it reads the last norm's result directly. Where
                the file lacks it, the token table stands in, unless the config says that they are not tied.

        Yields:
            Sites for the tables, the patches and the gains.
        """
        kind, gain = self._kind(kind), self._weight(first_norm)
        first = norm_of(kind, gain) if gain and not post_norm else Norm()
        last = norm_of(kind, None if norm is None else self._weight(norm), on_stream=post_norm)

        def wired(site: Site) -> Site:
            weights = dict(site.weights)
            for role, weight in site.weights.items():
                if kind and weight.wiring.writes == self.stream:
                    weights[role] = between(weight, Norm(), first, centred=kind.startswith("layer"))
                elif role == "head":
                    weights[role] = between(weight, last, Norm())
            return replace(site, weights=weights)

        own = wired(self.embedding(**tables))
        table = own.weights.get("token") or wired(self.embedding(token=shared)).weights.get("token")
        head = own.weights.get("head")
        tied = "head" in tables and self.config and self.setting("tie_word_embeddings") is not False
        if table and tied and not head:
            head = wired(self.embedding(head=replace(table, wiring=Wiring()))).weights["head"]
        gains = self._gains({"first_norm": first_norm, "norm": None if post_norm else norm})
        yield wired(self.conv(patch=patch))
        for site in (own, gains):  # either may turn out to have no weight of its own, and be dropped
            yield replace(site, table=table, unembedding=head)

    def _kind(self, kind: NormKind | None) -> NormKind | None:
        """Another architecture may use the same names for other norms, and a LoRA is not the whole weight."""
        return None if self.foreign or self.partial else kind

    def _layer(
        self,
        kind: NormKind | None,
        norms: Mapping[str, Part | None],
        memory: Part | None = None,
        on_stream: bool = False,
    ) -> Layer:
        kind = self._kind(kind)
        gains = {role: None if part is None else self._weight(part) for role, part in norms.items()}
        if not isinstance(memory, Node | None):
            raise TypeError("memory is a node that is placed in its stack, as in model[NORM].at(STACK)")
        source = (memory.stream, norm_of(kind, memory.weight, on_stream)) if memory else None
        return Layer(kind, self.stream, gains, source)

    def _gains(self, norms: Mapping[str, Part | None]) -> Site:
        site = self.other(**{role: part for role, part in norms.items() if part is not None})
        for role in norms.keys() & {*ON_STREAM, "first_norm", "norm"}:
            site = site.wire(role, writes=self.stream)
        return site

    def _weight(self, part: Part) -> Weight:
        found = self[part] if isinstance(part, str) else part
        return found.weight if isinstance(found, Node) else found

    def _site(self, kind: str, roles: Mapping[str, Part]) -> Site:
        weights = {}
        for role, part in roles.items():
            if weight := self._weight(part):
                if not weight.size:
                    raise Mismatch(f"the view of {weight.key} is empty")
                weight = weight if kind == "conv" else weight.squeeze()
                one_row = kind in ("embedding", "other") and weight.is_matrix and weight.shape[0] == 1
                weights[role] = weight.reshape(-1) if one_row else weight
        return Site(self.stack, kind, self.layer, weights)
