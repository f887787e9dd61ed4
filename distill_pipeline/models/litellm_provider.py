"""Any model that LiteLLM reaches."""

import json
import os
import warnings
from contextvars import ContextVar
from typing import Any

from distill_pipeline.core.settings.teachers import Endpoint
from distill_pipeline.models.errors import ProviderError
from distill_pipeline.models.exchange import ModelResponse, to_model_response

# LiteLLM takes its own options, such as an address or a fallback model, among a request's fields.
# So only these fields of an HTTP client's request reach it.
CLIENT_FIELDS = frozenset(
    {"messages", "tools", "tool_choice", "parallel_tool_calls", "functions", "function_call", "response_format"}
    | {"temperature", "top_p", "top_k", "seed", "n", "presence_penalty", "frequency_penalty", "logit_bias"}
    | {"max_tokens", "max_completion_tokens", "stop", "logprobs", "top_logprobs", "prediction", "modalities", "audio"}
    | {"reasoning_effort", "thinking", "verbosity", "service_tier", "web_search_options"}
)
# `task_timeout` ends a call. Without a timeout, LiteLLM ends it after 600 s, and it would be paid for again.
TIMEOUT_SECONDS = 24 * 3600
# The first two keep LiteLLM from downloading newer copies of its own files.
_ENABLED_VARIABLES = ("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "AIOHTTP_SO_KEEPALIVE")
# What the APIs behind LiteLLM call the model, the conversation and the tools, and the options of its clients.
_NOT_PARAMETERS = {"model", "messages", "system", "input", "instructions", "contents", "system_instruction", "tools"}
_NOT_PARAMETERS |= {"toolConfig", "extra_body", "extra_headers", "stream"}
_sent_parameters: ContextVar[dict[str, Any]] = ContextVar("sent_parameters")


def import_litellm() -> Any:
    """Import LiteLLM, configured to contact nothing but the teacher."""
    for name in _ENABLED_VARIABLES:
        os.environ.setdefault(name, "True")
    warnings.filterwarnings("ignore", ".* on TypedDict class .*ReadOnly")  # pydantic's, about LiteLLM's types
    import litellm

    litellm.suppress_debug_info = litellm.disable_hf_tokenizer_download = True
    return litellm


class LiteLLMProvider:
    """`drop_params` stays off: a parameter that LiteLLM rejects is adapted like one that a provider rejects."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._litellm = litellm = import_litellm()
        litellm.enable_anthropic_prompt_caching = True  # Claude caches only what a request marks
        litellm.logging_callback_manager.add_litellm_input_callback(_capture_sent_parameters)
        model = endpoint.model_id.removeprefix("litellm/")
        self._options: dict[str, Any] = {
            "model": model,
            "api_base": endpoint.api_base,
            "api_key": endpoint.api_key.get_secret_value().strip() if endpoint.api_key else None,
            "num_retries": 0,
            "max_retries": 0,
            "timeout": TIMEOUT_SECONDS,
        }
        self._headers = {name: value.get_secret_value() for name, value in endpoint.headers.items()}
        # A server with OpenAI's chat API gets `request` as it was typed, even a field that LiteLLM would reject.
        self._passthrough_keys: set[str] = set()
        if endpoint.api in ("openai", *litellm.openai_compatible_providers) and "/responses/" not in model:
            checked = set(endpoint.request or {}) & set(litellm.OPENAI_CHAT_COMPLETION_PARAMS)
            self._passthrough_keys = checked - set(litellm.get_supported_openai_params(model) or [])

    async def complete(self, body: dict[str, Any]) -> ModelResponse:
        options = self._options | {"extra_headers": dict(self._headers) or None}
        if passthrough := {key: body[key] for key in self._passthrough_keys & set(body)}:
            body = {key: body[key] for key in body if key not in passthrough} | {"extra_body": passthrough}
        _sent_parameters.set({})
        try:
            completion = await self._litellm.acompletion(**body | options)
        except Exception as error:  # each provider has its own classes; all carry a status
            headers = getattr(error, "litellm_response_headers", None)
            raise ProviderError(str(error), getattr(error, "status_code", 0), headers) from None
        response = to_model_response(completion.model_dump())
        response.sent = _sent_parameters.get()
        return response

    async def close(self) -> None:
        await self._litellm.close_litellm_async_clients()


def _capture_sent_parameters(call: dict[str, Any]) -> None:
    """Store the parameters on the wire, since LiteLLM renames and drops some."""
    wire = call["additional_args"].get("complete_input_dict") or {}
    wire = json.loads(wire) if isinstance(wire, str | bytes) else wire
    fields = wire | (wire.get("extra_body") or {})
    _sent_parameters.get({}).update({key: value for key, value in fields.items() if key not in _NOT_PARAMETERS})
