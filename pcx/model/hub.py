"""Reading from the Hugging Face hub, without running any of a repository's code."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def safe_hub_options() -> Iterator[dict[str, Any]]:
    """Give transformers' options for a load that runs no foreign code.

    Meanwhile, it asks no third service to convert weights, with the user's token.
    """
    variable = "DISABLE_SAFETENSORS_CONVERSION"
    was_set = variable in os.environ
    os.environ.setdefault(variable, "1")
    try:
        yield {"trust_remote_code": False}
    finally:
        if not was_set:
            os.environ.pop(variable, None)


def open_clip_config(name: str) -> dict[str, Any] | None:
    """Read the settings of a repository's model for open_clip, if it has one."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    try:
        path = hf_hub_download(name, "open_clip_config.json")
    except EntryNotFoundError, HfHubHTTPError:  # loading the model says what is wrong, if anything
        return None
    return json.loads(Path(path).read_text("utf-8"))["model_cfg"]


def first_line(error: Exception) -> str:
    """Give the cause of a library's error, without its advice."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].split(" Check out")[0]
