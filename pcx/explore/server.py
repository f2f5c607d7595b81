"""The local page: a server that only this user's browser, on this machine, can talk to."""

import json
import secrets
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

from pcx.errors import PCXError
from pcx.explore.session import Session
from pcx.views.pages import as_json, page

MAX_REQUEST_BYTES = 200_000_000
_LOOPBACK = "127.0.0.1"
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; script-src 'unsafe-inline'; img-src data:; "
    "style-src 'unsafe-inline'; connect-src 'self'; frame-ancestors 'none'",
}


class Server(ThreadingHTTPServer):
    """Its `address` holds a random token, without which every request is refused."""

    def __init__(self, session: Session, port: int = 0) -> None:
        try:
            super().__init__((_LOOPBACK, port), _Handler)
        except OSError as error:
            raise PCXError(f"Port {port} cannot be used ({error}). Choose another.") from error
        self.session, self.token = session, secrets.token_urlsafe(24)
        self.address = f"http://{_LOOPBACK}:{self.server_port}/{self.token}/"


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 60

    def do_GET(self) -> None:
        if self._is_allowed(""):
            self._send("text/html", page("pcx", "serverHost()"))

    def do_POST(self) -> None:
        if not self._is_allowed("request"):
            return
        try:
            length = int(self.headers["Content-Length"])
            if not 0 <= length <= MAX_REQUEST_BYTES:
                limit = {"error": f"Send at most {MAX_REQUEST_BYTES // 10**6} MB at a time."}
                self._send("application/json", as_json(limit), HTTPStatus.CONTENT_TOO_LARGE)
                return
            request = json.loads(self.rfile.read(length))
            name, values = request["name"], request["values"]
        except ValueError, TypeError, KeyError:
            self.send_error(HTTPStatus.BAD_REQUEST)
            return
        self._send("application/json", as_json(self.server.session.answer(name, values)))

    def _is_allowed(self, target: str) -> bool:
        """Another site's page has another Origin, or, if its name leads here, another Host.

        Any port will do, since a tunnel may have another.
        """
        host = self.headers["Host"] or ""
        is_local = host.rsplit(":", 1)[0] in (_LOOPBACK, "localhost")
        is_ours = self.headers["Origin"] in (None, f"http://{host}")
        expected = f"/{self.server.token}/{target}"
        has_token = secrets.compare_digest(urlsplit(self.path).path.encode(), expected.encode())
        if not (is_local and is_ours and has_token):
            self.send_error(HTTPStatus.FORBIDDEN, "Open the address that pcx explore has printed")
        return is_local and is_ours and has_token

    def _send(self, kind: str, text: str, status: HTTPStatus = HTTPStatus.OK) -> None:
        content = text.encode("utf-8", "replace")
        self.send_response(status)
        sizes = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(content))}
        for name, value in (_HEADERS | sizes).items():
            self.send_header(name, value)
        with suppress(ConnectionError):  # the page may have been left
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, format: str, *args: Any) -> None:
        """Each line would hold the token."""
