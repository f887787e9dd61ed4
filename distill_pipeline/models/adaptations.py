"""Changes to a request that a model needs. They are learnt from its answers, never from its name."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from distill_pipeline.models.apis.base import Body
from distill_pipeline.models.errors import ProviderError

# "max_tokens is too large" names a parameter too, but refuses only its value.
_UNSUPPORTED = re.compile(
    r"(?:not|n't) (?:currently |yet |be )?(?:support|allow|permit|compatible|accept|available|set|used|enabled)"
    r"|unsupported|incompatible|unrecognized|unknown|deprecated|forbidden|\bonly\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Adaptation:
    description: str  # follows the model's name in the log
    apply: Callable[[Body], Body]
    is_required_by: Callable[[ProviderError], bool] = lambda error: False


def _build_remover(name: str) -> Callable[[Body], Body]:
    return lambda body: {key: value for key, value in body.items() if key != name}


def _build_matcher(name: str) -> Callable[[ProviderError], bool]:
    """Return a test for errors that reject the parameter `name`. OpenAI puts it in `param`, others in the message."""
    name_pattern = re.compile(rf"\b(?:{name})\b", re.IGNORECASE)
    return lambda error: bool(name_pattern.search(error.param or error.message) and _UNSUPPORTED.search(error.message))


def _rename_max_tokens(body: Body) -> Body:
    if "max_tokens" not in body:
        return body
    return {"max_completion_tokens": body["max_tokens"]} | _build_remover("max_tokens")(body)


STOP_CUTS_REASONING = Adaptation(
    "looks for `stop` in its reasoning too. It is no longer sent, and replies are cut here.", _build_remover("stop")
)
_ERROR_ADAPTATIONS = [
    Adaptation(
        "refuses `stop`. It is no longer sent, and replies are cut here.",
        _build_remover("stop"),
        _build_matcher("stop|stop_?sequences"),
    ),
    Adaptation(
        "refuses `max_tokens`. It is sent as `max_completion_tokens`.", _rename_max_tokens, _build_matcher("max_tokens")
    ),
    Adaptation(
        "refuses `tool_choice`. It is no longer sent, so the model may answer without a tool.",
        _build_remover("tool_choice"),
        _build_matcher("tool_?choice|tool choice|forced tool use"),
    ),
    Adaptation(
        "refuses `temperature`. It is no longer sent.", _build_remover("temperature"), _build_matcher("temperature")
    ),
    Adaptation(
        "refuses `stream_options`. It is no longer sent, so the tokens of a stream may be estimated.",
        _build_remover("stream_options"),
        _build_matcher("stream_options"),
    ),
    Adaptation(
        'takes tools only without reasoning. Requests with tools get `reasoning_effort = "none"`. '
        'To keep the reasoning, use model_id = "litellm/openai/responses/NAME".',
        lambda body: {"reasoning_effort": "none"} | body if "tools" in body else body,
        lambda error: bool(re.search(r"tools.*reasoning_effort.{0,12}none", error.message, re.DOTALL)),
    ),
]


def apply_adaptations(body: Body, adaptations: list[Adaptation]) -> Body:
    for adaptation in adaptations:
        body = adaptation.apply(body)
    return body


def find_adaptation(error: ProviderError, sent: Body) -> Adaptation | None:
    """Return the adaptation that `error` requires, unless `sent` already has it."""
    if not error.is_rejection:
        return None
    return next((item for item in _ERROR_ADAPTATIONS if item.is_required_by(error) and item.apply(sent) != sent), None)
