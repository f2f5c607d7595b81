"""Progress bars that appear only when work takes a while."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress_bar(what: str, show: bool, items: Iterable[Any] | None = None, **options: Any) -> Any:
    return tqdm(
        items, desc=what, disable=not show, delay=2, mininterval=0.5, leave=False, **options
    )
