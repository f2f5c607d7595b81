"""Commands that look into a run."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pcx.cli import options
from pcx.errors import PCXError
from pcx.support.signed import FIGURE, FIGURE_FORMATS, write_figure


def explain(
    run: options.RunOrCheckpoint,
    sample: Annotated[
        str, Argument(help="An image file, a text, or a training sample's file name or index.")
    ],
    out: Annotated[Path | None, Option(help="A figure file: .png, .pdf or .svg.")] = None,
    label: Annotated[str | None, Option(help="Compare with this class, not the predicted.")] = None,
    target: Annotated[
        int | None,
        Option(min=0, help="Which box, region, label or output, as `pcx predict` numbers them: 0."),
    ] = None,
    prototype: Annotated[int | None, Option(help="Compare with this one, not the nearest.")] = None,
    model: options.RunModel = None,
    weights: options.Weights = None,
    data: options.Moved = None,
    localisation: options.Localisation = "upsampling",
    view: Annotated[str, Option(help="For such a model: box, crop or heatmap.")] = "box",
    device: options.Device = None,
    names: options.Names = False,
    encoder: options.Encoder = None,
) -> None:
    """Say what one prediction rests on, and how it compares with the prototypes."""
    is_file = os.path.isfile(sample)  # unlike pathlib, this takes a text of any length
    _require_figure(out, run, Path(sample) if is_file else None)
    if options.is_checkpoint(run):
        options.refuse_for_checkpoints(
            model=model, weights=weights, prototype=prototype, target=target, names=names or None
        )
        case_based = options.open_checkpoint(run, data, device)
        by_patches = case_based.explain(sample, label, localisation=localisation)
        _show_explanation(by_patches, partial(by_patches.plot, view), out)
    else:
        fitted = options.open_run(run, model, weights, device, data)
        options.add_names(fitted, run, names, encoder)
        is_index = sample.isdecimal() and not is_file
        by_concepts = fitted.explain(
            int(sample) if is_index else sample, label, prototype, target=target
        )
        _show_explanation(by_concepts, by_concepts.plot, out)


def _require_figure(out: Path | None, *inputs: Path | None) -> None:
    if out is not None:
        options.require_output(out, FIGURE, *inputs)
        if out.suffix.lower() not in FIGURE_FORMATS:
            raise PCXError(f"--out must end in .png, .pdf, .svg or .jpg, which {out} does not.")


def _show_explanation(explanation: object, plot: Callable[[], Any], out: Path | None) -> None:
    if out is not None:
        write_figure(plot(), out, dpi=200)
    options.show(explanation, out)


def factors(
    run: options.Run,
    label: Annotated[str | None, Option(help="One class, in full: a name or a label.")] = None,
    search: Annotated[str | None, Option(help="Words or an image file to look for.")] = None,
    out: Annotated[Path | None, Option(help="With --label, a figure: .png, .pdf or .svg.")] = None,
    names: options.Names = False,
    encoder: options.Encoder = None,
    model: options.RunModel = None,
    weights: options.Weights = None,
    data: options.Moved = None,
    device: options.Device = None,
) -> None:
    """Say what the model's evidence for each class rests on."""
    _require_figure(out, run)
    if (out is not None and label is None) or (search is not None and label is not None):
        raise PCXError("Give --label with or without --out, or --search, or none of them.")
    from pcx.concepts.factors.wording import MACHINE_NAMES

    fitted = options.open_run(run, model, weights, device, data, needs_model=False)
    options.add_names(fitted, run, names or search is not None, encoder)
    if search is not None:
        found = fitted.search(search)
        lines = [found.head(10).round(2).to_string(index=False)]
    elif label is None:
        found_factors = fitted.concepts.factors
        lines = [
            line
            for each in found_factors.fit_all()
            for line in (fitted.factors(each).attrs["sentence"], found_factors.context_line(each))
            if line
        ]
    else:
        table = fitted.factors(label)
        lines = [table.attrs["sentence"], table.round(2).to_string(index=False)]
        lines += [
            f"Prototype {row.prototype} ({row.share:.0%}): {row.description or 'as the class'}"
            for row in fitted.prototypes(label).itertuples()
        ]
        if out is not None:
            write_figure(fitted.plot.factors(label), out, dpi=150)
    options.show("\n".join(lines + [MACHINE_NAMES] * bool(fitted.fit_.naming)), out)


def explore(
    run: options.Run,
    review: Annotated[
        Path | None, Option(exists=True, help="New images or texts, to list by their risk.")
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="By default any that is free.")] = 0,
    browser: Annotated[bool, Option(help="Open the page in a browser.")] = True,
    model: options.RunModel = None,
    weights: options.Weights = None,
    data: options.Moved = None,
    device: options.Device = None,
    names: options.Names = False,
    encoder: options.Encoder = None,
) -> None:
    """Look through a run by clicking, on a page that only this machine can open."""
    import webbrowser
    from contextlib import suppress

    from pcx.explore.server import Server

    fitted = options.open_run(run, model, weights, device, data, needs_model=review is not None)
    options.add_names(fitted, run, names, encoder)
    with Server(fitted._session(review, run), port) as server, suppress(KeyboardInterrupt):
        print(f"Open {server.address}\nMarks are saved in {run}. Stop with Ctrl+C.", flush=True)
        if browser:
            webbrowser.open(server.address)
        server.serve_forever()


def mark(
    run: options.Run,
    label: Annotated[str | None, Option(help="The class: a name or a label.")] = None,
    prototype: Annotated[int | None, Option(help="Its number within the class.")] = None,
    factor: Annotated[int | None, Option(help="A factor of the class to name instead.")] = None,
    concept: Annotated[int | None, Option(help="A concept to name instead.")] = None,
    mark: Annotated[str | None, Option(help="valid, spurious or mislabelled; '' removes.")] = None,
    name: Annotated[str | None, Option(help="Your name for it; '' removes.")] = None,
) -> None:
    """Name or mark a prototype, or name a factor or a concept, in the run file."""
    from pcx.estimator import PCX

    fitted = PCX.load(run)
    is_only_named = prototype is None and mark is None
    is_for_prototype = concept is None and factor is None and (mark, name) != (None, None)
    if factor is not None and label is not None and name is not None and is_only_named:
        fitted.name_factor(label, factor, name)
    elif concept is not None and label is None and name is not None and is_only_named:
        fitted.name_concept(concept, name)
    elif label is not None and prototype is not None and is_for_prototype:
        fitted.mark(label, prototype, mark, name)
    else:
        raise PCXError(
            "Give --label and --prototype with --mark or --name, --label and --factor with --name, "
            "or --concept with --name."
        )
    fitted.save(run)
    print(f"Saved in {run}")
