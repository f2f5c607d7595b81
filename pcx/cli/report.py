"""`pcx report`: on a run, or straight from a model and its data."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pcx.cli import options
from pcx.cli.fit import fitted_run
from pcx.errors import PCXError

_OF_FIT = inspect.signature(fitted_run).parameters


def _with_options_of_fit(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer, in place of `**settings`, the options of `pcx fit` that the command lacks."""
    signature = inspect.signature(command)
    *own, _ = signature.parameters.values()
    borrowed = [option for name, option in _OF_FIT.items() if name not in signature.parameters]
    vars(command)["__signature__"] = signature.replace(parameters=[*own, *borrowed])
    command.__annotations__ |= {option.name: option.annotation for option in borrowed}
    return command


@_with_options_of_fit
def report(
    run: Annotated[
        Path | None,
        Argument(
            help="A run file, or a model with built-in prototypes. Without one, --model is fitted "
            "on --data first.",
            show_default=False,
        ),
    ] = None,
    out: Annotated[Path, Option(help="An .html file, or a folder.")] = Path("report.html"),
    model: options.RunModel = None,
    weights: options.Weights = None,
    data: Annotated[
        Path | None, Option(help="The training data, as for `pcx fit`. A run remembers its own.")
    ] = None,
    save: Annotated[
        Path | None, Option(help="A file for the new run, to resume from and to predict with.")
    ] = None,
    localisation: options.Localisation = "upsampling",
    device: options.Device = None,
    names: options.Names = False,
    encoder: options.Encoder = None,
    **settings: Any,
) -> None:
    """Write an HTML report on what the model has learned, suspicious things first."""
    from pcx.views.pages import page_path

    out = page_path(out)  # refuses a foreign file before the work
    if run is None:
        if model is None or data is None:
            raise PCXError("Give a run file, or --model and --data.")
        settings |= {"device": device, "names": names, "encoder": encoder}
        fitted = fitted_run(model, data, save, weights, **settings)
        options.show(fitted.audit(), save, fitted.report(out))
        return
    changed = [name for name, value in settings.items() if value != _OF_FIT[name].default]
    if changed or save is not None:
        option = [*changed, "save"][0].replace("_", "-")
        raise PCXError(f"--{option} is for a new fit. Leave it out, or else the run file.")
    if options.is_checkpoint(run):
        options.refuse_for_checkpoints(model=model, weights=weights, names=names or None)
        print(f"Wrote {options.open_checkpoint(run, data, device).report(out, localisation)}")
        return
    fitted = options.open_run(run, model, weights, device, data, needs_model=False)
    options.add_names(fitted, run, names, encoder)
    print(f"Wrote {fitted.report(out)}")
