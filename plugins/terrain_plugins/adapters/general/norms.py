"""Place the norms of a layer and of a stack's ends, for the types whose wiring the sweep has verified."""

from collections.abc import Iterator
from typing import NamedTuple

from terrain import Node, Norm, NormKind, Site
from terrain_plugins.adapters.general import names, verified
from terrain_plugins.adapters.general.stacks import Stack, blocks_of


class Style(NamedTuple):
    """Without a `kind`, norms get their roles and nothing is folded.

    `order` is "pre", "post" or "parallel". Two more are like "pre", but allow for a block whose gain is not in
    the file: under "gainless" it has a norm all the same, and under "direct" it reads the stream as it is.
    """

    order: str = "pre"
    kind: NormKind | None = None


def style(tower: Node, model_type: str, stack: Stack) -> Style:
    """The type's usual style, unless one of its settings says otherwise."""
    usual = verified.STYLES.get(model_type)
    if not usual or ".N" in stack.path:  # what joins two stages is not described
        return Style()
    order, kind = usual
    moved = (other for (key, value), other in verified.SWITCHES.items() if tower.setting(key) is value)
    stated = str(tower.setting("norm_type|layer_norm_type|normalization_type", kind)).lower()
    if tower.setting(verified.UNWIRED_BY.get(model_type, "")) or ("rms" in stated) != ("rms" in kind):
        return Style()
    return Style(next(moved, order), kind)


def layer(node: Node, sites: list[Site], style: Style, stack: Stack) -> Iterator[Site]:
    """The sites of one layer with their norms, and the gains."""
    roles = _roles(node)
    if style.order == "post":
        first = _around(stack, names.FIRST_NORM) or _around(stack, "layer_norm")
        yield from node.post_norm(style.kind, *sites, first=first or node[names.FIRST_NORM], **roles)
    elif style.order == "parallel":
        yield from node.parallel(style.kind, *sites, **roles)
    elif style.order == "pre":
        yield from node.pre_norm(style.kind, *sites, **roles)
    else:
        gains: dict[str, str | None] = {"norm1": None, "norm2": None, **roles}
        for site in node.pre_norm(style.kind, *sites, memory=None, **gains):
            yield _without_bare_norm(site) if style.order == "direct" else site
    yield node.other(modulation="norm1.linear|img_mod.1|norm.linear")


def _without_bare_norm(site: Site) -> Site:
    for role, weight in site.weights.items():
        if (norm := weight.wiring.before) and norm.divides and not norm.gain:
            site = site.wire(role, before=Norm())
    return site


def _roles(layer: Node) -> dict[str, str]:
    roles = {
        "norm1": names.NORM1,
        "cross_attention_norm": names.CROSS_NORM,
        "norm2": names.NORM2,
        "post_norm1": names.POST_NORM1,
        "post_norm2": names.POST_NORM2,
        "scale1": names.SCALE1,
        "scale2": names.SCALE2,
    }
    # Llama's post_attention_layernorm feeds the MLP. Gemma 2's acts on the attention's output.
    if "pre_feedforward_layernorm|pre_mlp_layernorm|post_feedforward_layernorm" in layer:
        roles |= {"post_norm1": f"{names.POST_NORM1}|post_attention_layernorm"}
        roles |= {"norm2": "pre_feedforward_layernorm|pre_mlp_layernorm"}
    if len(blocks := blocks_of(layer)) > 1 and ("norm3" in layer or "attn2" in layer):
        roles |= {"cross_attention_norm": "norm2", "norm2": "norm3"}
    self_attentions = [block for block, _ in blocks if block is not layer and "cross" not in block.path]
    if self_attentions:
        within = self_attentions[0].path.removeprefix(f"{layer.path}.")
        for role, options in (("q_norm", names.Q_NORM), ("k_norm", names.K_NORM)):
            roles[role] = "|".join(f"{within}.{option}" for option in options.split("|"))
    return {role: name for role, name in roles.items() if len(layer[name].shape) == 1}


def ends(tower: Node, stack: Stack, style: Style) -> Iterator[Site]:
    """The tables and norms before and after the layers."""
    top = tower.at(stack.name)
    absent = top[names.LATENT]
    tables = {"token": names.TOKEN, "position": names.POSITION, "type": names.TYPE}
    found = {role: _around(stack, name) or absent for role, name in tables.items()}
    outer = [tower[".".join(stack.path.split(".")[:end])] for end in (2, 1, 0)]
    if stack.name == "encoder" and not found["token"]:
        found["token"] = next((node["shared"] for node in outer if node["shared"].weight), absent)
    if stack.name == "decoder" and found["token"]:
        found["head"] = next((node[names.HEAD] for node in outer if node[names.HEAD].weight), absent)
    first, last = _around(stack, names.FIRST_NORM), _around(stack, names.LAST_NORM)
    if style.order == "post" and not first and last is not None and last.path.endswith(".layer_norm"):
        first, last = last, None  # wav2vec 2.0 has this one norm, at whichever end its layers leave bare
    head_is_indirect = "lm_head.dense" in tower or "projection_head" in tower  # a layer stands before it
    kind = None if stack.name == "decoder" and head_is_indirect else style.kind
    patch = _around(stack, names.PATCH)
    found |= {"patch": patch if patch and len(patch.shape) > 2 else absent}
    yield from top.ends(
        kind, first_norm=first or absent, norm=last or absent, post_norm=style.order == "post", **found
    )
    yield top.tokens(**{role: _around(stack, name) or absent for role, name in names.TOKENS.items()})
    yield top.other(pooler=_around(stack, "pooler.dense") or absent).wire("pooler", reads=top.stream)


def _around(stack: Stack, name: str) -> Node | None:
    """The nearest module of that name that has a weight."""
    return next((home[name] for home in stack.homes if home[name].weight), None)
