"""The explorer in a notebook. It talks through the kernel, so it needs no port."""

from typing import Any

import numpy as np

from pcx.errors import PCXError
from pcx.explore.session import Session
from pcx.views.pages import front_end

try:
    from anywidget import AnyWidget
except ImportError as error:
    raise PCXError(
        "run.explore() needs pcx's extra `explore`: pip install anywidget, and reload the "
        "notebook's page. Without it, use run.report() or the command `pcx explore`."
    ) from error


class Widget(AnyWidget):
    """The explorer in a notebook. It answers while no cell is running.

    Attributes
    ----------
    selection : ndarray of int
        The data set indices of the selected samples, as `PCX.correct` and `PCX.show` take them.
    """

    _esm = f"{front_end()}\nexport default {{ render }};"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.on_msg(self._answer)

    @property
    def selection(self) -> np.ndarray:
        """The data set indices of the selected samples."""
        return self._session.selection

    def _answer(self, _: Any, request: dict[str, Any], buffers: Any) -> None:
        self.send({"id": request["id"], **self._session.answer(request["name"], request["values"])})
