"""The command that trains models with built-in prototypes."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pcx.cli import options


def train(
    config: Annotated[Path, Argument(help="A YAML file.", exists=True, dir_okay=False)],
    out: Annotated[Path | None, Option(help="The run folder. By default runs/CONFIG.")] = None,
    data: Annotated[Path | None, Option(help="The data set, in place of the config's.")] = None,
    device: options.Device = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Start anew in this folder.")] = False,
) -> None:
    """Train a ProtoPNet or one of its relatives. Run it again to resume."""
    from pcx.casebased.files.config import train_from_config

    out = out or Path("runs", config.stem)
    model, accuracy = train_from_config(config, out, data, options.pick_device(device), overwrite)
    tested = "" if accuracy is None else f", {accuracy:.1%} of the test images correct"
    count = len(model.prototype_table())
    summary = f"{type(model).__name__}: {count:,} prototypes, {model.n_classes} classes{tested}"
    options.show(summary, out)
