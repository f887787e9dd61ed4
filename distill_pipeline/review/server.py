"""Serve the review page on the loopback interface, to authenticated, same-origin requests only."""

import re
import socket
import threading
from contextlib import suppress

import uvicorn
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import LogFunction
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.review.authentication import TokenAuthenticator
from distill_pipeline.review.project import ReviewProject
from distill_pipeline.review.remote_sync import RemoteSync
from distill_pipeline.review.routes import ReviewRoutes

ADDRESS = "127.0.0.1"
# Any port, since an SSH tunnel can forward another one.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?", re.IGNORECASE)
_SECURITY_HEADERS = {
    # If a trajectory's text were ever rendered as markup, it could still run no script and fetch no URL.
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def run_server(settings: Settings, log: LogFunction) -> None:
    try:
        listener = socket.create_server((ADDRESS, settings.review_port))
    except OSError as error:
        raise ConfigurationError(
            f"Port {settings.review_port}: {error.strerror}. Choose another with --port."
        ) from None
    remote_sync = RemoteSync(settings)
    routes, authenticator = ReviewRoutes(ReviewProject(settings), remote_sync), TokenAuthenticator()
    threading.Thread(target=remote_sync.run_forever, daemon=True).start()
    threading.Thread(target=routes.maintain_search_index, daemon=True).start()
    url = f"http://{ADDRESS}:{listener.getsockname()[1]}/?token={authenticator.token}"
    log(f"Review {settings.state_dir} at {url}  (Ctrl+C stops it)")
    app = add_request_checks(routes.app, authenticator)
    config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", proxy_headers=False)
    with listener, suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def add_request_checks(app: ASGIApp, authenticator: TokenAuthenticator) -> ASGIApp:
    async def check_request(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        rejection = _get_rejection_message(scope["method"], Headers(scope=scope))
        response = PlainTextResponse(rejection, 403) if rejection else authenticator.intercept(Request(scope))
        await (response or app)(scope, receive, send_with_headers)

    return check_request


def _get_rejection_message(method: str, headers: Headers) -> str | None:
    host, origin = headers.get("host", ""), headers.get("origin")
    if not _LOOPBACK_HOST.fullmatch(host):  # DNS rebinding
        return "Open this page as 127.0.0.1 or localhost."
    if origin != f"http://{host}" and (origin or method not in ("GET", "HEAD")):
        return "This request did not come from the review page."
    return None
