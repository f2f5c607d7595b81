"""Commands that make a run and use it on new images."""

from functools import cache, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pcx.cli import options
from pcx.errors import PCXError
from pcx.support.outputs import Kind, holds_something
from pcx.support.tables import PREDICTIONS

if TYPE_CHECKING:
    from pcx.estimator import PCX
    from pcx.results import Prediction


def fitted_run(
    model: options.Model,
    data: Annotated[
        Path,
        Option(
            help="A folder of images or of class folders, a .csv of files or texts with their "
            "labels, a data.yaml or a COCO .json."
        ),
    ],
    out: Annotated[Path | None, Option(help="The run file to write.")] = Path("run.h5"),
    weights: options.Weights = None,
    task: Annotated[
        str,
        Option(
            help="classification, multilabel, regression, embedding, zero-shot, detection or "
            "segmentation. By default it is told from the model and the labels."
        ),
    ] = "auto",
    annotations: options.Annotations = None,
    threshold: Annotated[
        float | None, Option(help="The confidence from which a box or a label counts: 0.5.")
    ] = None,
    clusters: Annotated[
        str | None, Option(help="For an embedding without labels: a number of groups, or auto.")
    ] = None,
    reference: Annotated[
        str | None,
        Option(help="For a regression: the value to explain against. By default the mean."),
    ] = None,
    tolerance: Annotated[
        str | None, Option(help="For a regression: the largest error that counts as right.")
    ] = None,
    layer: Annotated[
        list[str] | None, Option(help="By default the last feature map. May be repeated.")
    ] = None,
    composite: options.Composite = "epsilon",
    score: Annotated[str, Option(help="What gives the verdict, such as Mahalanobis.")] = "pcx",
    n_prototypes: Annotated[str, Option(help="For each class: a number, or auto.")] = "auto",
    classes: options.Classes = None,
    class_names: Annotated[
        str | None,
        Option(help="A name for each label: cat,dog or a file. A CLIP classifies by them."),
    ] = None,
    unlabelled: Annotated[bool, Option("--unlabelled", help="Fit by predicted class.")] = False,
    calibration: options.Calibration = None,
    calibration_annotations: options.CalibrationAnnotations = None,
    false_alarm_rate: Annotated[float, Option(help="Share of ordinary images to flag.")] = 0.05,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    value_range: options.ValueRange = None,
    bands: options.Bands = None,
    fast_decoding: Annotated[
        bool, Option("--fast-decoding", help="Decode large JPEG files at a reduced size.")
    ] = False,
    device: options.Device = None,
    precision: options.Precision = "float32",
    random_state: Annotated[int, Option(min=0, help="The seed.")] = 0,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a run that was made with other settings.")
    ] = False,
    ray: options.Ray = None,
    names: options.Names = False,
    encoder: options.Encoder = None,
) -> Any:
    """Find a model's factors, prototypes and shortcuts. Run it again to resume."""
    from pcx.store.files import PCX_FILE

    if out is not None:
        options.require_output(out, PCX_FILE, data, calibration)
    options.require_calibration_for(calibration_annotations, calibration)
    if unlabelled and annotations is not None:
        raise PCXError("Give --annotations or --unlabelled, not both.")
    if not (n_prototypes == "auto" or n_prototypes.isdecimal()):
        raise PCXError(f"--n-prototypes takes a number or 'auto', not {n_prototypes!r}.")
    from pcx.cli import tasks
    from pcx.cli.classes import parse_class_names, parse_classes
    from pcx.estimator import PCX
    from pcx.model.concept_model import ConceptModel
    from pcx.support.files import side_file

    given_names, device = parse_class_names(class_names), options.pick_device(device)
    network = options.open_model(model, weights, size, mean, std, value_range, bands, fast_decoding)

    @cache
    def output_kind() -> str:
        probe = ConceptModel(network, composite=composite, device=device)
        return probe.engine(probe.open(data).example()).kind

    chosen = tasks.parse_task(
        task,
        output_kind,
        clusters=clusters,
        reference=reference,
        tolerance=tolerance,
        threshold=threshold,
    )
    if size:
        options.keep_whole_images(network, output_kind)
    source = ConceptModel(network).open(data)
    mapping = parse_classes(classes, None if annotations else source.class_names)
    run = PCX(
        network,
        layer[0] if layer and len(layer) == 1 else layer or None,
        task=chosen,
        score=score,
        composite=composite,
        n_prototypes="auto" if n_prototypes == "auto" else int(n_prototypes),
        classes=mapping.classes,
        class_names=given_names or mapping.names,
        unlabelled=unlabelled,
        false_alarm_rate=false_alarm_rate,
        store=side_file(out) if out and overwrite and holds_something(out) else out,
        device=device,
        precision=precision,
        random_state=random_state,
        overwrite=overwrite,
        **options.backend(ray),
    ).fit(source, annotations)
    tasks.calibrate(run, calibration, calibration_annotations)
    if out is not None:
        _save_audited(run, out, overwrite)
    options.add_names(run, out, names, encoder)
    return run


@wraps(fitted_run, assigned=("__doc__", "__annotate__"))
def fit(**settings: Any) -> None:
    options.show(fitted_run(**settings), settings["out"])


def _save_audited(run: "PCX", path: Path, overwrite: bool = False) -> None:
    """The file then has all that needs the model, and `pcx audit` answers at once."""
    run.concepts.factors.fit_for_saving()
    run.audit()
    run.save(path, overwrite=overwrite)


def update(
    run: options.Run,
    data: Annotated[Path, Option(exists=True, help="All training images, as for `pcx fit`.")],
    out: Annotated[Path | None, Option(help="The run file to write. By default the same.")] = None,
    model: options.RunModel = None,
    weights: options.Weights = None,
    classes: options.Classes = None,
    annotations: options.Annotations = None,
    calibration: options.Calibration = None,
    calibration_annotations: options.CalibrationAnnotations = None,
    device: options.Device = None,
    ray: options.Ray = None,
) -> None:
    """Fit a run again after images or classes were added. Only the new images are extracted."""
    from pcx.cli import tasks
    from pcx.cli.classes import classes_for
    from pcx.store.files import PCX_FILE
    from pcx.store.runs import holds_run

    out = out or run
    a_run = Kind("a run", lambda path: PCX_FILE.recognises(path) and holds_run(path))
    options.require_output(out, a_run, data, calibration)
    options.require_calibration_for(calibration_annotations, calibration)
    fitted = options.open_run(run, model, weights, device, None)
    is_in_place = out.exists() and out.samefile(run)
    if is_in_place and calibration is None and fitted.calibration_ == "held-out":
        raise PCXError(
            f"{run} was calibrated on held-out images, which fitting again would undo. Give "
            "--calibration, or another --out."
        )
    notes, grown = fitted.fit_.notes, tasks.annotated_again(fitted, data, annotations)
    fitted.set_params(store=out, **options.backend(ray)).update(grown, classes_for(classes, data))
    if is_in_place and len(fitted.fit_.notes) < len(notes):
        raise PCXError(f"That would drop names or marks from {run}. Write to another file: --out.")
    tasks.calibrate(fitted, calibration, calibration_annotations)
    _save_audited(fitted, out)
    options.show(fitted, out)


def predict(
    run: options.Run,
    images: Annotated[
        list[Path], Argument(help="Image files or folders, or a .csv of texts.", show_default=False)
    ],
    out: Annotated[Path | None, Option(help="A CSV file for all results.")] = None,
    model: options.RunModel = None,
    weights: options.Weights = None,
    data: options.Moved = None,
    false_alarm_rate: Annotated[float | None, Option(help="By default that of the run.")] = None,
    value_range: options.ValueRange = None,
    bands: options.Bands = None,
    device: options.Device = None,
) -> None:
    """Say for each image whether its prediction, or each of its boxes, is an ordinary one."""
    if out is not None:
        options.require_output(out, PREDICTIONS, run, data, *images)
    fitted = options.open_run(run, model, weights, device, data)
    if false_alarm_rate is not None:
        fitted.false_alarm_rate = false_alarm_rate
    options.change_reading(fitted, value_range, bands)
    result = fitted.predict(images)
    if out is not None:
        result.to_csv(out)
    options.show("\n".join([result.headline(), *_strangest(result)]), out)


def _strangest(result: "Prediction") -> list[str]:
    from pcx.data.classes import NO_CLASS
    from pcx.results import BOX_COLUMNS

    if not len(result):
        return []
    table = result.to_frame().nlargest(10, "outlier_score")
    table["class_name"] = table["class_name"].replace("", NO_CLASS)
    columns = ["file" if "file" in table else "index", "target", "class_name", "value"]
    columns += [*BOX_COLUMNS, "p_error", "prototype", "p_value", "is_outlier"]
    formats = dict.fromkeys(BOX_COLUMNS, "{:.0f}".format) | {"value": "{:.4g}".format}
    shown = table.filter(columns).round({"p_error": 4, "p_value": 4})
    return ["The strangest:"] * (len(result) > 10) + [
        shown.to_string(index=False, formatters=formats)
    ]


def layers(
    model: options.Model,
    weights: options.Weights = None,
    data: Annotated[Path | None, Option(help="Images to measure on. By default noise.")] = None,
    composite: options.Composite = "epsilon",
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    value_range: options.ValueRange = None,
    bands: options.Bands = None,
    device: options.Device = None,
) -> None:
    """List the layers that can be explained, and how much of the logit reaches each."""
    import numpy as np
    from PIL import Image

    from pcx.model.check import check

    network = options.open_model(model, weights, size, mean, std, value_range, bands)
    noise = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    )
    table = check(network, data or noise, composite=composite, device=options.pick_device(device))
    table["share"] = table["share"].map("{:.1%}".format)
    table["shape"] = ["x".join(map(str, shape)) for shape in table["shape"]]
    table["note"] = np.select(
        [table.pop("default"), table.pop("bypassed")], ["default", "bypassed"], ""
    )
    print(table.to_string(index=False))
    print(
        f"\nshare: of the predicted logit, on {data or 'noise (give --data for real images)'}; "
        "biases absorb the rest.\nbypassed: a skip connection or a parallel branch goes around it."
    )


def demo(out: Annotated[Path, Option(help="The folder to write to.")] = Path("pcx-demo")) -> None:
    """Train a small network with a planted shortcut, and look into it. Needs no download."""
    from pcx.demo.tour import run_demo

    run_demo(out)
