"""What a provider's error means: wait, try again, give up on this task, or stop the run."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from distill_pipeline.errors import InputError

TIMED_OUT = 499
MAX_MESSAGE_CHARS = 4000
MAX_THROTTLED_SECONDS = 900
PER_MINUTE_LIMIT_SECONDS = 65
# What parsing raises for a body that is not JSON, or not of the expected shape.
MALFORMED_BODY_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError, InputError)
# For an error that comes inside a 200, by its `code` or `type`.
_EMBEDDED_STATUSES = {
    **dict.fromkeys(["rate_limit_exceeded", "rate_limit_error", "insufficient_quota"], 429),
    **dict.fromkeys(["context_length_exceeded", "invalid_request_error", "invalid_prompt"], 400),
    "invalid_api_key": 401,
    "overloaded_error": 529,
}


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


_NO_CREDIT = _compile(
    r"credit balance is too low|insufficient.(balance|credits)|exceeded_current_quota|billing_hard_limit|arrearage"
    r"|(key|budget) limit exceeded|reached your specified \w+ usage limits|platform\.openai\.com.*insufficient_quota"
)
_WRONG_KEY = _compile(r"api.key.(not.valid|invalid|expired)|(invalid|incorrect).api.key")
_WRONG_MODEL = _compile(r"model_not_found|(invalid|unknown|no such|not a valid) model\b|provider not provided")
# A 429 for one request that is larger than the whole limit. No wait helps it.
_TOO_LARGE = _compile(r"request too large")
_RETRY_DELAY = re.compile(r'"retryDelay":\s*"(\d+(?:\.\d+)?)s"')


class GatewayStoppedError(Exception):
    """No new call may start, as when the budget is spent."""


class InvalidRequestError(Exception):
    """A client's request that the gateway rejects itself, with the HTTP `status`."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class ProviderError(Exception):
    """A call that gave no reply. One that is neither fatal nor transient is about its own task."""

    def __init__(self, body: str, status: int = 0, headers: Mapping[str, str] | None = None) -> None:
        details = _parse_error_details(body)
        self.message = str(details.get("message") or body)[:MAX_MESSAGE_CHARS]
        self.param = str(details.get("param") or "")
        self.status = status
        # For an HTTP client, which may act on a code such as context_length_exceeded.
        self.details = {key: details[key] for key in ("type", "code", "param") if isinstance(details.get(key), str)}
        self.details["message"] = self.message
        self.model_id = ""  # the gateway says which model it was
        self.remedy = ""
        self.body = body = body[:MAX_MESSAGE_CHARS]
        self.retry_after = _parse_retry_after(headers or {}, body)

        has_retry_hint = self.retry_after is not None or "in_flight_budget" in body
        is_out_of_credit = status in (400, 402, 403, 429) and bool(_NO_CREDIT.search(body))
        is_rate_limit = status == 429 and not is_out_of_credit and not _TOO_LARGE.search(body)
        # Being told to wait is no error, and does not count against `max_retries`.
        self.is_throttle = is_rate_limit or (status == 402 and has_retry_hint)
        # Every other call would fail too.
        self.is_fatal = not self.is_throttle and (
            is_out_of_credit or status in (401, 402) or (status in (400, 403) and bool(_WRONG_KEY.search(body)))
        )

    def __str__(self) -> str:
        return " ".join(filter(None, [f"HTTP {self.status}:" if self.status else "", self.remedy, self.body]))

    @property
    def client_status(self) -> int:
        """The status with which the gateway passes this error on."""
        return 504 if self.status == TIMED_OUT else self.status if self.status >= 400 else 502

    @property
    def is_transient(self) -> bool:
        return not self.is_fatal and (self.is_throttle or self.status in (0, 408, 409) or self.status >= 500)

    @property
    def is_rejection(self) -> bool:
        """The provider will not take this request. It may take others."""
        return not (self.is_fatal or self.is_transient) and self.status != TIMED_OUT

    @property
    def suggests_wrong_setup(self) -> bool:
        """A wrong address or model, unless the same model has answered other requests."""
        return self.status in (301, 302, 307, 308, 404, 405) or bool(_WRONG_MODEL.search(self.body))

    @property
    def may_be_out_of_credit(self) -> bool:
        """Alibaba's limit per minute has the code of OpenAI's empty account. Only a minute's wait tells them apart."""
        return self.status == 429 and "insufficient_quota" in self.body and "token-limit" not in self.body

    @property
    def longest_wait_seconds(self) -> float:
        return PER_MINUTE_LIMIT_SECONDS if self.may_be_out_of_credit else MAX_THROTTLED_SECONDS


def get_embedded_status(error: Any) -> int:
    """Return the status that an `error` object inside a 200 stands for. Without one, it counts as a server error."""
    code, kind = (str(error.get(key)) for key in ("code", "type")) if isinstance(error, dict) else ("", "")
    if code.isdecimal() and 400 <= int(code) < 600:
        return int(code)
    return _EMBEDDED_STATUSES.get(code) or _EMBEDDED_STATUSES.get(kind, 502)


def _parse_error_details(body: str) -> dict[str, Any]:
    """Return the error object of a JSON body. Gemini wraps the body in a list, and vLLM has no `error` key."""
    with suppress(ValueError, LookupError, AttributeError, RecursionError):
        value = json.loads(body)
        value = value[0] if isinstance(value, list) else value
        error = value.get("error") or value
        return error if isinstance(error, dict) else {"message": error}
    return {}


def _parse_retry_after(headers: Mapping[str, str], body: str) -> float | None:
    """The header holds seconds or a date. Gemini puts the seconds in the body."""
    value = headers.get("retry-after") or (match[1] if (match := _RETRY_DELAY.search(body)) else "")
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return None
