"""The JSON that a store keeps beside its columns."""

from typing import Any, NotRequired, TypedDict

TASK_COLUMNS = "head/task "  # the start of the names of what a task has learned

# What must be the same for stored vectors to be reused. Errors quote its keys.
Fingerprint = TypedDict(
    "Fingerprint",
    {
        "weights": str,
        "layers": list[str],
        "concept_axes": list[int],
        "concepts": dict[str, str] | None,  # by layer, where they are not channels
        "task": NotRequired[str | None],  # None where each sample has one row
        "centres": NotRequired[str | None],  # how those of an embedding were made
        "outputs": str | bool | None,
        "composite": str,
        "precision": str,
        "output": int | str | None,
        "classes": list[int],
        "labels": NotRequired[list[Any] | None],  # where they are not the class numbers
        "target": str,
        "preprocessing": str,
        "data or preprocessing": str,
    },
)


class Description(TypedDict):
    """What the inputs and the classes were like."""

    class_names: list[str]
    task: NotRequired[dict[str, Any] | None]  # the name and settings of a built-in one
    folders: NotRequired[list[str] | None]
    columns: NotRequired[list[str] | None]  # of a DataFrame
    depths: NotRequired[list[str]]
    aliases: dict[str, str]
    probe: Any  # made-up inputs with their logits, as `relevance.probe` gives them
    input_shape: list[int]
    channel_axis: NotRequired[int | None]  # in a batch of inputs; 1 if it is missing
    value_range: list[list[float]]  # the input values of black and of white
    normalisation: tuple[list[float], list[float]] | None
    preprocessing: dict[str, Any] | None
    random: bool
    root: str | None
    has_files: bool


def checksum_column(fingerprint: Fingerprint) -> str:
    """A checksum belongs to a sample, which only in classification is the same as a row."""
    return "inputs/checksum" if fingerprint.get("task") else "samples/checksum"
