"""Translate a Responses or Anthropic request to Chat Completions, and the response back, with LiteLLM's converters."""

from collections.abc import Callable
from typing import Any

from distill_pipeline.core.messages.apis.bodies import parse_request
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.models.apis import ANTHROPIC
from distill_pipeline.models.apis.base import Body, ModelApi
from distill_pipeline.models.errors import ProviderError
from distill_pipeline.models.litellm_provider import CLIENT_FIELDS, import_litellm

ResponseTranslator = Callable[[Body], Body]


def translate_request(api: ModelApi, body: Body, model_id: str) -> tuple[Body, ResponseTranslator]:
    """Return the Chat Completions form of `body`, and a function that converts its completion to the form of `api`."""
    try:
        import_litellm()
    except ModuleNotFoundError:
        raise ConfigurationError(
            f"The agent calls /v1{api.path}, which {model_id} does not serve. "
            "Install distill-pipeline with its [litellm] extra to have such calls translated."
        ) from None
    if body.get("previous_response_id") or body.get("conversation"):
        raise ProviderError("The gateway does not hold the history of this request. Send all of it in `input`.", 400)
    translate = _translate_anthropic if api is ANTHROPIC else _translate_responses
    try:
        request, translate_response = translate(body | {"model": model_id, "stream": False})
    except Exception as error:  # LiteLLM raises many types for input that it cannot convert
        raise ProviderError(f"The request cannot be translated for {model_id}: {error}", 400) from None
    chat_body = {key: value for key, value in request.items() if key in CLIENT_FIELDS and value not in (None, [])}
    if not chat_body.get("tools") and (parsed := parse_request(body)) and parsed.tools:  # its record would list them
        raise ProviderError(f"The request's tools cannot be translated for {model_id}.", 400)
    return chat_body, translate_response


def _translate_anthropic(body: Body) -> tuple[Any, ResponseTranslator]:
    from litellm import ModelResponse
    from litellm.llms.anthropic.messages.adapters.transformation import LiteLLMAnthropicMessagesAdapter

    adapter = LiteLLMAnthropicMessagesAdapter()
    request, tool_names = adapter.translate_anthropic_to_openai(body)
    return request, lambda reply: dict(
        adapter.translate_openai_response_to_anthropic(ModelResponse(**reply), tool_names)
    )


def _translate_responses(body: Body) -> tuple[Any, ResponseTranslator]:
    from litellm.llms.base_llm.base_utils import map_developer_role_to_system_role
    from litellm.responses.additional_tools import with_additional_tools_hoisted
    from litellm.responses.litellm_completion_transformation.transformation import (
        LiteLLMCompletionResponsesConfig as Converter,
    )

    body = dict(with_additional_tools_hoisted(body, drop_params=False))  # Codex sends its tools among the input
    items, options = body["input"], {key: value for key, value in body.items() if key not in ("input", "model")}

    def translate_response(reply: Body) -> Body:
        response = Converter.transform_chat_completion_response_to_responses_api_response(items, options, reply)
        body = response.model_dump(mode="json", exclude_none=True, warnings=False)
        for item in body["output"]:
            if item["type"] == "reasoning":  # LiteLLM gives it the shape of a message, which strict clients reject
                item.pop("role", None)
                item["content"] = [{"type": "reasoning_text", "text": part["text"]} for part in item.get("content", [])]
                item.setdefault("summary", [])
        return body

    request = Converter.transform_responses_api_request_to_chat_completion_request(body["model"], items, options)
    request["messages"] = map_developer_role_to_system_role(request["messages"])
    return request, translate_response
