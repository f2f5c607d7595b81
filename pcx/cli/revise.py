"""Commands that find faults, and remove them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from pcx.cli import options
from pcx.errors import PCXError
from pcx.support.outputs import Kind, head_of, output
from pcx.support.tables import AUDITED_SAMPLES, write_csv

if TYPE_CHECKING:
    from pcx.audit.findings import Audit

_SIGNATURE = "corrected weights"
_WEIGHTS = Kind(_SIGNATURE, lambda path: f'"pcx":"{_SIGNATURE}"'.encode() in head_of(path))


def audit(
    run: options.Run,
    out: Annotated[Path | None, Option(help="A CSV file with every sample and its flags.")] = None,
    test: Annotated[
        Path | None, Option(exists=True, help="Test images, to find their copies in training.")
    ] = None,
    model: options.RunModel = None,
    weights: options.Weights = None,
    data: options.Moved = None,
    device: options.Device = None,
    names: options.Names = False,
    encoder: options.Encoder = None,
) -> None:
    """List shortcuts, wrong labels, duplicates, foreign groups and weak slices."""
    if out is not None:
        options.require_output(out, AUDITED_SAMPLES, run, test)
    from pcx.store.printed import kept_audit

    if not any((out, test, model, data, names, encoder)) and (text := kept_audit(run)):
        options.show(text)
        return
    from pcx.audit.auditor import Auditor  # not PCX, whose engine takes seconds to import
    from pcx.audit.samples import sample_table
    from pcx.run.fit import Fit
    from pcx.store.runs import read_run

    store, state = read_run(run)
    fit = Fit.from_state(state, store)
    could_search = fit.search is None and state["settings"]["model_name"] is not None
    if could_search or fit.naming or any((test, model, data, names, encoder)):
        fitted = options.open_run(run, model, weights, device, data, needs_model=test is not None)
        options.add_names(fitted, run, names, encoder)
        found, store, fit = fitted.audit(test=test), fitted.store_, fitted.fit_
    else:
        found = Auditor(store, fit, progress=True).run()
    if out is not None:
        rate = state["settings"]["false_alarm_rate"]
        write_csv(sample_table(store, fit, found, rate), out, AUDITED_SAMPLES)
    options.show(found, out)


def revise(
    run: options.Run,
    out: Annotated[Path, Option(help="The corrected weights, for --weights.")] = Path(
        "corrected.safetensors"
    ),
    finding: Annotated[
        int | None, Option(min=1, help="Its number in `pcx audit`. By default the first shortcut.")
    ] = None,
    marked: Annotated[
        bool, Option("--marked", help="Remove what the samples marked spurious share instead.")
    ] = False,
    validation: Annotated[
        Path | None, Option(exists=True, help="Unseen images without the artifact, to check on.")
    ] = None,
    method: Annotated[str, Option(help="By default the best of several.")] = "auto",
    layer: Annotated[str | None, Option(help="By default where the artifact is clearest.")] = None,
    model: options.RunModel = None,
    weights: options.Weights = None,
    data: options.Moved = None,
    device: options.Device = None,
) -> None:
    """Remove a shortcut from the model, and check that it is gone."""
    options.require_output(out, _WEIGHTS, run, weights)
    if out.suffix != ".safetensors":
        raise PCXError(f"--out must end in .safetensors, which {out} does not.")
    if marked and finding is not None:
        raise PCXError("Give --finding or --marked, not both.")
    from safetensors.torch import save

    from pcx.relevance.shift import VERSION
    from pcx.revise.outcomes import require_correctable

    fitted = options.open_run(run, model, weights, device, data)
    require_correctable(fitted.concept_model_)
    chosen = None if marked else _chosen(fitted.audit(), finding)
    corrected = fitted.correct(chosen, validation=validation, method=method, layer=layer)
    state = {name: x.cpu().contiguous().clone() for name, x in corrected.state_dict().items()}
    with output(out, _WEIGHTS) as file:
        file.write(save(state, {"pcx": _SIGNATURE, "format_version": str(VERSION)}))
    options.show(corrected.correction or "The correction is not checked.", out)


def _chosen(audit: "Audit", number: int | None) -> Any:
    findings = audit.findings
    if number is not None and number > len(findings):
        raise PCXError(f"The audit has {len(findings)} findings, so there is no number {number}.")
    matching = (
        findings[findings["kind"] == "shortcut"] if number is None else findings[number - 1 :]
    )
    if matching.empty:
        raise PCXError("The audit finds no shortcut. Name another finding with --finding.")
    print(f"Removing finding {matching.index[0] + 1}: {matching['sentence'].iloc[0]}")
    return matching.iloc[0]
