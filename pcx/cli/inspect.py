"""Commands that look into a run."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pcx.cli import options
from pcx.errors import PCXError
from pcx.support.signed import FIGURE, FIGURE_FORMATS, write_figure
from pcx.support.tables import AUDITED_SAMPLES, write_csv


def _refuse_for_checkpoints(**given: Any) -> None:
    if names := [name for name, value in given.items() if value is not None]:
        raise PCXError(
            f"--{names[0]} is for runs of `pcx fit`, not for a checkpoint. Leave it out."
        )


def explain(
    run: options.RunOrCheckpoint,
    image: Annotated[Path, Argument(help="An image file.", exists=True, dir_okay=False)],
    out: Annotated[Path | None, Option(help="A figure file: .png, .pdf or .svg.")] = None,
    label: Annotated[str | None, Option(help="Compare with this class, not the predicted.")] = None,
    prototype: Annotated[int | None, Option(help="Compare with this one, not the nearest.")] = None,
    model: options.RunModel = None,
    weights: options.Weights = None,
    data: options.Moved = None,
    localisation: options.Localisation = "upsampling",
    view: Annotated[str, Option(help="For such a model: box, crop or heatmap.")] = "box",
    device: options.Device = None,
) -> None:
    """Show how one image compares with the prototypes."""
    if out is not None:
        options.require_output(out, FIGURE, run, image)
        if out.suffix.lower() not in FIGURE_FORMATS:
            raise PCXError(f"--out must end in .png, .pdf, .svg or .jpg, which {out} does not.")
    if options.is_checkpoint(run):
        _refuse_for_checkpoints(model=model, weights=weights, prototype=prototype)
        case_based = options.open_checkpoint(run, data, device)
        by_patches = case_based.explain(image, label, localisation=localisation)
        _show_explanation(by_patches, partial(by_patches.plot, view), out)
    else:
        fitted = options.open_run(run, model, weights, device, data)
        by_concepts = fitted.explain(image, label, prototype)
        _show_explanation(by_concepts, by_concepts.plot, out)


def _show_explanation(explanation: object, plot: Callable[[], Any], out: Path | None) -> None:
    if out is not None:
        write_figure(plot(), out, dpi=200)
    options.show(explanation, out)


def audit(
    run: options.Run,
    out: Annotated[Path | None, Option(help="A CSV file with every sample and its flags.")] = None,
) -> None:
    """List shortcuts, bad labels and clusters of outliers. Needs neither model nor images."""
    if out is not None:
        options.require_output(out, AUDITED_SAMPLES, run)
    from pcx.audit import findings as audit  # not PCX, whose engine takes a second to import
    from pcx.audit import samples
    from pcx.run.fit import Fit
    from pcx.store.runs import read_run

    store, state = read_run(run)
    fit = Fit.from_state(state, store)
    findings = audit.audit(store, fit, audit.MIN_SCORE, progress=True)
    if out is not None:
        rate = state["settings"]["false_alarm_rate"]
        write_csv(samples.sample_table(store, fit, findings, rate), out, AUDITED_SAMPLES)
    options.show(findings, out)


def report(
    run: options.RunOrCheckpoint,
    out: Annotated[Path, Option(help="An .html file, or a folder.")] = Path("report.html"),
    model: options.RunModel = None,
    weights: options.Weights = None,
    data: options.Moved = None,
    localisation: options.Localisation = "upsampling",
    device: options.Device = None,
) -> None:
    """Write an HTML report on what the model has learned, suspicious things first."""
    from pcx.views.pages import page_path

    out = page_path(out)  # refuses a foreign file before the work
    if options.is_checkpoint(run):
        _refuse_for_checkpoints(model=model, weights=weights)
        print(f"Wrote {options.open_checkpoint(run, data, device).report(out, localisation)}")
        return
    fitted = options.open_run(run, model, weights, device, data, needs_model=False)
    if fitted.model is None:
        print("Without --model, the report has no heatmaps and does not crop reference samples.")
    print(f"Wrote {fitted.report(out)}")


def mark(
    run: options.Run,
    label: Annotated[str | None, Option(help="The prototype's class: a name or a label.")] = None,
    prototype: Annotated[int | None, Option(help="Its number within the class.")] = None,
    concept: Annotated[int | None, Option(help="A concept to name instead.")] = None,
    mark: Annotated[str | None, Option(help="valid, spurious or mislabelled; '' removes.")] = None,
    name: Annotated[str | None, Option(help="Your name for it; '' removes.")] = None,
) -> None:
    """Name or mark a prototype, or name a concept, in the run file."""
    from pcx.estimator import PCX

    fitted = PCX.load(run)
    is_for_concept = label is None and prototype is None and mark is None
    is_for_prototype = concept is None and (mark is not None or name is not None)
    if is_for_concept and concept is not None and name is not None:
        fitted.name_concept(concept, name)
    elif is_for_prototype and label is not None and prototype is not None:
        fitted.mark(label, prototype, mark, name)
    else:
        raise PCXError(
            "Give --label and --prototype with --mark or --name, or --concept with --name."
        )
    fitted.save(run)
    print(f"Saved in {run}")
