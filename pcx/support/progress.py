"""Progress bars that appear only when work takes a while."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress_bar(what: str, show: bool, items: Iterable[Any] | None = None, **options: Any) -> Any:
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules  # a log file gets few lines
    delay, interval = (2, 0.3) if watched else (10, 30)
    return tqdm(
        items,
        what,
        disable=not show,
        delay=delay,
        mininterval=interval,
        maxinterval=60,
        leave=False,
        **options,
    )
