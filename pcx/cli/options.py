"""Options that several commands share, and what they open."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from pcx.errors import DataError, ModelError, PCXError, StoreError
from pcx.support.limits import MAX_SIDE
from pcx.support.outputs import Kind, require_replaceable

if TYPE_CHECKING:
    from torch import nn

    from pcx.casebased import CaseBasedModel
    from pcx.data.preprocessing import Preprocessing
    from pcx.estimator import PCX

_MODEL_HELP = (
    "timm/NAME, a torchvision name, a Hugging Face OWNER/NAME, FILE.py:FUNCTION, or the "
    "checkpoint of a model with built-in prototypes."
)

Run = Annotated[Path, Argument(help="A run file from `pcx fit`.", show_default=False)]
RunOrCheckpoint = Annotated[
    Path, Argument(help="A run file, or a model with built-in prototypes.", show_default=False)
]
Localisation = Annotated[
    str, Option(help="For built-in prototypes: upsampling, backprop, smoothgrad, prp or random.")
]
Model = Annotated[str, Option(help=_MODEL_HELP, show_default=False)]
RunModel = Annotated[str | None, Option(help=f"{_MODEL_HELP} By default the run's hub model.")]
Weights = Annotated[Path | None, Option(help="A state dict (.pt or .safetensors) for the model.")]
Moved = Annotated[Path | None, Option(help="The training images, if moved or not known.")]
Device = Annotated[str | None, Option(help="cpu, cuda or mps. By default the fastest there is.")]
Composite = Annotated[str, Option(help="The concept score, such as epsilon_plus_flat.")]
Layer = Annotated[str | None, Option(help="By default the last feature map.")]
Classes = Annotated[
    str | None,
    Option(
        help="The model output of each folder or label: 3,5,8 or cat=281,dog=207 or a CSV file."
    ),
]
Annotations = Annotated[
    Path | None,
    Option(
        exists=True,
        help="Boxes or masks for --data: a COCO .json, or a folder of YOLO text files or of mask "
        "images. By default any in labels/ or masks/ beside images/.",
    ),
]
CalibrationAnnotations = Annotated[
    Path | None, Option(exists=True, help="Boxes or masks for --calibration.")
]
Calibration = Annotated[
    Path | None,
    Option(
        exists=True, help="Held-out images, for a guaranteed rate. Of a data.yaml, its val images."
    ),
]
Ray = Annotated[
    str | None, Option(metavar="[ADDRESS]", help="Share the work on a Ray cluster, or a local Ray.")
]
Names = Annotated[bool, Option("--names", help="Name the factors with CLIP, and keep the names.")]
Encoder = Annotated[str | None, Option(help="Another CLIP or SigLIP of the hub, for --names.")]
Precision = Annotated[str, Option(help="float32, or bfloat16 for speed.")]
Size = Annotated[
    int | None,
    Option(
        min=1,
        max=8192,
        help="Image size, if not the model's own. For DETR and its like, the shorter side.",
    ),
]
Mean = Annotated[str | None, Option(help="Channel means, as 0.5,0.5,0.5. One value: greyscale.")]
Std = Annotated[str | None, Option(help="Channel deviations, like --mean.")]
ValueRange = Annotated[
    str | None, Option(help="Black and white in images with more than 8 bits, as 0,4095.")
]
Bands = Annotated[str | None, Option(help="The bands or pages that the model takes, as 0,1,2.")]


def pick_device(device: str | None) -> str:
    import torch

    if device:
        return device
    is_available = torch.accelerator.is_available()  # torch may be built for one that is absent
    accelerator = torch.accelerator.current_accelerator() if is_available else None
    return accelerator.type if accelerator else "cpu"


def backend(ray: str | None) -> dict[str, Any]:
    return {"backend": "ray" if ray else "local", "address": ray}


def require_output(path: Path, kind: Kind, *inputs: Path | None) -> None:
    """Fail before the work, not after it."""
    if path.is_dir() or not path.parent.is_dir():
        raise StoreError(f"Cannot write {path}: --out must name a file in an existing folder.")
    require_replaceable(path, kind, inputs)


def require_table(path: Path | None, kind: Kind, *inputs: Path | None) -> None:
    if path is not None:
        require_output(path, kind, *inputs)
        if path.suffix.lower() not in (".csv", ".md", ".tex"):
            raise StoreError(f"--out must end in .csv, .md or .tex, which {path} does not.")


def show(result: object, *written: Path | None) -> None:
    """Call this last: printing into a closed pipe, as with `| head`, ends the command."""
    print(result, *(f"Wrote {path}" for path in written if path is not None), sep="\n")


def is_checkpoint(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (".safetensors", ".pth", ".pt", ".pkl", ".yml")


def refuse_for_checkpoints(**given: Any) -> None:
    if names := [name for name, value in given.items() if value is not None]:
        raise PCXError(
            f"--{names[0]} is for runs of `pcx fit`, not for a checkpoint. Leave it out."
        )


def open_checkpoint(path: Path, data: Path | None, device: str | None) -> "CaseBasedModel":
    from pcx.casebased import load_checkpoint
    from pcx.data.layouts import open_split

    model = load_checkpoint(path).to(pick_device(device))
    if model.preprocessing is None:
        raise ModelError(f"{path} does not say how to preprocess images. Use it from Python.")
    return model.find_sources(open_split(data, "train", model.preprocessing)) if data else model


def _load(name: str, weights: Path | None) -> "nn.Module":
    from pcx.model.loading import load_model

    if weights is None and Path(name).exists() and is_checkpoint(Path(name)):
        from pcx.casebased import load_checkpoint

        return load_checkpoint(name)
    return load_model(name, weights)


def open_model(
    name: str,
    weights: Path | None,
    size: int | None,
    mean: str | None,
    std: str | None,
    value_range: str | None = None,
    bands: str | None = None,
    fast_decoding: bool = False,
) -> "nn.Module":
    """The model, with its own preprocessing changed by the options that were given."""
    from dataclasses import replace

    from pcx.data.preprocessing import Preprocessing, preprocessing_of
    from pcx.data.tokens import Tokenizer

    model = _load(name, weights)
    if isinstance(getattr(model, "preprocessing", None), Tokenizer):
        return model
    models_own = preprocessing_of(model)
    if models_own is None and not (size and mean and std):
        raise ModelError(
            f"{name} does not say how to preprocess images. Give --size, --mean and --std (0 and 1 "
            "for none; three values each for colour), or set model.preprocessing = "
            "pcx.Preprocessing(...) in its function."
        )
    changes: dict[str, Any] = _resized(models_own or Preprocessing(), size) if size else {}
    changes |= _preprocessing_changes(mean=mean, std=std, value_range=value_range, bands=bands)
    changes |= {"fast_decoding": True} if fast_decoding else {}
    model.preprocessing = replace(models_own or Preprocessing(), **changes)  # type: ignore[assignment]
    return model


def _resized(own: "Preprocessing", size: int) -> dict[str, Any]:
    """The changes for `--size`. A model that sees all of an image goes on doing so."""
    if own.sizes_vary:
        longest = size * own.size[1] // own.size[0] if own.crop_mode == "whole" else MAX_SIDE
        return {"size": (size, min(longest, MAX_SIDE)), "crop_mode": "whole"}
    return {"size": (size, size), "resize": (size, size) if own.resize == own.size else size}


def keep_whole_images(model: "nn.Module", output_kind: Callable[[], str]) -> None:
    """Squash images to `--size` for a detector or segmenter, since a crop would hide objects."""
    from dataclasses import replace

    from pcx.data.preprocessing import preprocessing_of

    own = preprocessing_of(model)
    if (
        own
        and own.crop_mode != "border"
        and isinstance(own.resize, int)
        and output_kind() != "flat"
    ):
        model.preprocessing = replace(own, resize=own.size, crop_mode="center")  # type: ignore[assignment]


def require_calibration_for(annotations: Path | None, calibration: Path | None) -> None:
    if annotations is not None and calibration is None:
        raise DataError("--calibration-annotations needs their images. Give --calibration.")


def _preprocessing_changes(**texts: str | None) -> dict[str, Any]:
    """Read the options that were given as lists of numbers."""
    changes = {}
    for key, text in texts.items():
        number, example = (int, "0,1,2") if key == "bands" else (float, "0.5,0.5,0.5")
        try:
            if text:
                changes[key] = tuple(map(number, text.split(",")))
        except ValueError:
            example = "0,4095" if key == "value_range" else example
            option = key.replace("_", "-")
            raise DataError(f"--{option} takes numbers such as {example}, not {text!r}.") from None
    return changes


def change_reading(run: "PCX", value_range: str | None, bands: str | None) -> None:
    """Read new image files with another range, or other bands, than the training images."""
    from dataclasses import replace

    from pcx.data.preprocessing import Preprocessing

    changes = _preprocessing_changes(value_range=value_range, bands=bands)
    model = run.concept_model_
    if changes and isinstance(model.transform, Preprocessing):
        model.preprocessing = replace(model.transform, **changes)


def add_names(run: "PCX", path: Path | None, names: bool, encoder: str | None) -> None:
    """Name a run's factors if that is asked for and still to do, and keep that in its file."""
    if (names or encoder) and not run.concepts.names.are_from(encoder):
        run.describe(encoder)
        if path is not None:
            run.save(path)
            print(f"Saved the names in {path}")


def open_run(
    path: Path,
    model: str | None,
    weights: Path | None,
    device: str | None,
    data: Path | None,
    needs_model: bool = True,
) -> "PCX":
    """A run with its model. The file itself can only name a model of a hub, never code."""
    from pcx.estimator import PCX
    from pcx.model.loading import is_hub_name
    from pcx.store.runs import read_settings

    name = model or read_settings(path)["model_name"]
    if model is None and not is_hub_name(name):
        if not needs_model:
            return PCX.load(path, None, data)
        raise ModelError(
            f"{path} was not made with a model of a hub. Name the model with "
            "--model (such as FILE.py:FUNCTION) and --weights."
        )
    return PCX.load(path, _load(name, weights), data, device=pick_device(device), progress=True)
