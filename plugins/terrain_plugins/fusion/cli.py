"""`terrain fusion`. Every `terrain --help` loads this module, so the work is imported only when it is run."""

from collections.abc import Callable
from pathlib import Path

import click

import terrain

PAPER_RECIPES = ("paper", "paper-apart")
RECIPES = ("default", *PAPER_RECIPES, "cca", "procrustes")
AFTER_AN_INTERRUPT = {
    "train": ", but the training itself will start again",
    "run_battery": ", and so are the finished runs; a new --out repeats them",
}
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
NEW = click.Path(path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def data_options[Command: Callable[..., None]](command: Command) -> Command:
    images = click.option("--images", type=FOLDER, required=True, help="The folder that holds the pictures.")
    split = click.option("--split", type=FILE, help="A list of the images to use, one name a line.")
    return click.argument("captions", type=FILE)(images(split(command)))


def encoder_options[Command: Callable[..., None]](command: Command) -> Command:
    text = click.option("--text", default="bert-large", help="A BERT-like encoder: preset, Hub id or folder.")
    vision = click.option("--vision", default="dinov2-large", help="A ViT-like encoder, named likewise.")
    return text(vision(command))


def model_options[Command: Callable[..., None]](command: Command) -> Command:
    text = click.option("--text", help="Where the model's text encoder is, if it has moved.")
    vision = click.option("--vision", help="Where its vision encoder is, if it has moved.")
    return click.argument("model", type=FOLDER)(text(vision(command)))


def workspace_options[Command: Callable[..., None]](command: Command) -> Command:
    device = click.option("--device", default="auto", help="auto, cpu or cuda[:N].")
    cache = click.option(
        "--cache",
        type=NEW,
        default="~/.cache/terrain/fusion",
        envvar="TERRAIN_FUSION_CACHE",
        show_envvar=True,
        help="Where features and search indexes are kept.",
    )
    return device(cache(command))


def _run(name: str, device: str, cache: Path, **options: object) -> None:
    from . import commands

    def work(device: str) -> None:
        getattr(commands, name)(commands.Workspace.open(device, cache.expanduser()), **options)

    try:
        terrain.or_on_cpu(work, terrain.pick_device(device))
    except KeyboardInterrupt:
        raise click.Abort(f"the features so far are kept{AFTER_AN_INTERRUPT.get(name, '')}") from None


@click.group(context_settings={"show_default": True})
def fusion() -> None:
    """Train, evaluate and search with a text-image retriever."""


@fusion.command()
@data_options
@click.option("--out", type=NEW, required=True, help="A new folder for the model.")
@click.option("--recipe", type=click.Choice(RECIPES), default="default", help="The model and its training.")
@encoder_options
@click.option(
    "--holdout",
    type=click.FloatRange(0, 0.5),
    show_default="0.1, or 0 if the data has a split",
    help="The share of the images, up to 1,000, to test on instead of training on.",
)
@click.option("--max-images", type=click.IntRange(min=2), help="Train on a random sample of this size.")
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, help="Seeds the weights and the batches.")
@workspace_options
def train(device: str, cache: Path, **options: object) -> None:
    """Train a model on captioned images.

    CAPTIONS is COCO's JSON, a Flickr token file, or a CSV, TSV, JSONL or Parquet table with the columns
    `image` and `caption`.
    """
    _run("train", device, cache, **options)


@fusion.command("eval")
@model_options
@data_options
@click.option("--paper-protocol", is_flag=True, help="Add the paper's protocol and its control.")
@json_option
@workspace_options
def evaluate(device: str, cache: Path, **options: object) -> None:
    """Measure retrieval on images that MODEL was not trained on."""
    _run("score", device, cache, **options)


@fusion.command()
@model_options
@click.argument("folder", type=FOLDER)
@click.argument("query")
@click.option("--top", type=click.IntRange(min=1), default=10, help="How many pictures to list.")
@json_option
@workspace_options
def search(device: str, cache: Path, **options: object) -> None:
    """List the pictures under FOLDER that best match QUERY."""
    _run("find", device, cache, **options)


@fusion.command()
@data_options
@click.option("--test-split", type=FILE, help="A list of the images to test on.")
@click.option(
    "--transfer",
    type=(FILE, FOLDER),
    multiple=True,
    required=True,
    metavar="CAPTIONS DIR",
    help="The second data set. If repeated, the parts form one pool.",
)
@click.option("--out", type=NEW, default="reports/fusion-battery.parquet", help="A new Parquet file.")
@click.option(
    "--recipe",
    "recipes",
    type=click.Choice(PAPER_RECIPES),
    multiple=True,
    default=PAPER_RECIPES,
    help="Repeatable.",
)
@encoder_options
@workspace_options
def battery(device: str, cache: Path, out: Path, **options: object) -> None:
    """Run the paper's five experiments: seeds, losses, depth, data scale and transfer."""
    if out.exists():
        raise terrain.TerrainError(f"{out}: already exists; name a new file")
    _run("run_battery", device, cache, out=out, **options)
