"""Commands that look into a run."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pcx.cli import options


def explain(
    run: options.Run,
    image: Annotated[Path, Argument(help="An image file.", exists=True, dir_okay=False)],
    out: Annotated[Path | None, Option(help="A figure file: .png, .pdf or .svg.")] = None,
    label: Annotated[str | None, Option(help="Compare with this class, not the predicted.")] = None,
    prototype: Annotated[int | None, Option(help="Compare with this one, not the nearest.")] = None,
    model: options.RunModel = None,
    weights: options.Weights = None,
    data: options.Moved = None,
    device: options.Device = None,
) -> None:
    """Show how one image differs from its prototype, concept by concept."""
    if out is not None:
        options.require_output(out, run, image)
    explanation = options.open_run(run, model, weights, device, data).explain(
        image, label, prototype
    )
    print(explanation)
    if out is not None:
        explanation.plot().savefig(out, dpi=200)
        print(f"Wrote {out}")
