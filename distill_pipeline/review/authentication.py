"""Admit only the user who started the server: by the token in the printed URL, and afterwards by a cookie."""

import secrets
from pathlib import Path

import click
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from distill_pipeline.core.storage import open_locked
from distill_pipeline.core.text import compute_digest

COOKIE_MAX_AGE_SECONDS = 30 * 24 * 3600
_LOGIN_PAGE = Path(__file__).parent / "static" / "login.html"


class TokenAuthenticator:
    """The token lasts as long as the process. The cookie outlives it, so bookmarks work after a restart."""

    def __init__(self) -> None:
        self.token = secrets.token_hex(24)
        self._cookie_value = _read_or_create_secret(Path(click.get_app_dir("distill-pipeline")) / "cookie_secret")
        # Cookies are shared by all ports, and an SSH tunnel puts another machine's server on one of them.
        self._cookie_name = f"distill-review-{compute_digest(self._cookie_value)[:8]}"

    def intercept(self, request: Request) -> Response | None:
        """Return the response that logs the client in or refuses it, or None if `request` may proceed."""
        has_cookie = _is_equal(request.cookies.get(self._cookie_name, ""), self._cookie_value)
        token = request.query_params.get("token")
        if token is not None and (has_cookie or _is_equal(token.strip(), self.token)):
            response = RedirectResponse(request.url.remove_query_params("token"), 303)
            # Lax, since the links in Dagster's UI are cross-site navigations.
            response.set_cookie(
                self._cookie_name, self._cookie_value, COOKIE_MAX_AGE_SECONDS, httponly=True, samesite="lax"
            )
            return response
        if has_cookie or request.scope["path"].startswith("/static/"):
            return None
        return HTMLResponse(_LOGIN_PAGE.read_bytes(), 403)


def _read_or_create_secret(path: Path) -> str:
    """`path` is outside the state directory, which other users may share and CI may upload."""
    with open_locked(path) as file:
        file.seek(0)
        if not (secret := file.read()):
            file.write(secret := secrets.token_bytes(32))
    return secret.hex()


def _is_equal(actual: str, expected: str) -> bool:
    return secrets.compare_digest(actual.encode(), expected.encode())
