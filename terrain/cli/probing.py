"""`terrain probe`. `terrain --help` loads this module, so everything else is imported when it runs."""

from typing import TYPE_CHECKING, Unpack

import click

import terrain
from terrain.cli import options
from terrain.cli.commands import finish, print_json

if TYPE_CHECKING:
    from terrain.api.keywords import Keywords
    from terrain.api.probing import Pooling, Precision

    class Given(Keywords):
        data: str
        images: str | None
        split: str | None
        samples: int | None
        ablate: bool
        pool: Pooling
        dtype: Precision
        max_tokens: int


@click.command()
@click.argument("model")
@click.argument("other", required=False)
@click.option("--data", metavar="PATH", required=True, help="A text file, a table, or a folder of pictures.")
@click.option("--images", metavar="DIR", help="The pictures that a caption table names.")
@click.option("--split", metavar="FILE", help="A list of the pictures to use, one name a line.")
@click.option("--samples", type=click.IntRange(min=1), metavar="N", help="Use this many, drawn at random.")
@click.option("--ablate", is_flag=True, help="Also drop each layer in turn, and measure the effect.")
@click.option(
    "--pool",
    type=click.Choice(["auto", "mean", "first", "last"]),
    default="auto",
    help="Which tokens stand for a sample.  [default: the class token, or else the mean]",
)
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16"]),
    default="float32",
    show_default=True,
    help="That of the matrix products.",
)
@click.option(
    "--max-tokens", type=click.IntRange(min=4), metavar="N", default=512, show_default=True, help="In a text."
)
@options.metrics
@options.storing
@options.as_json
@options.settings
@options.locating
@options.on_device()
def probe(model: str, other: str | None, as_json: bool, **rest: Unpack[Given]) -> None:
    """Run a model on data. With two: do they agree, and in which layers?

    It finds neurons that never fire, massive activations and layers to drop, and writes
    profiles/<name>--on-<data>.parquet.
    """
    from terrain.cli.probe_view import print_probe

    try:
        result = terrain.probe(model, other, **rest)
    except KeyboardInterrupt:
        raise click.Abort("no result was stored, so the same command starts again") from None
    if as_json:
        print_json(terrain.summary(result))
    else:
        print_probe(result)
    finish([result], True, False)
