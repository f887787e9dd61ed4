"""The ways to reach a model. Each makes one try; `gateway` does the retrying."""

from typing import Any, Protocol

from distill_pipeline.core.settings.teachers import Endpoint
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.models.exchange import ModelResponse
from distill_pipeline.models.http_provider import HttpProvider


class Provider(Protocol):
    async def complete(self, body: dict[str, Any]) -> ModelResponse:
        """Send a Chat Completions `body`."""

    async def close(self) -> None: ...


def open_provider(endpoint: Endpoint) -> Provider:
    """Return the provider of `endpoint`. This can take minutes, for a local model that must be downloaded."""
    try:
        if endpoint.is_litellm:
            from distill_pipeline.models.litellm_provider import LiteLLMProvider

            return LiteLLMProvider(endpoint)
        if endpoint.is_local:
            from distill_pipeline.models.local.provider import SUPPORTED_FIELDS, LocalProvider

            if unknown := [name for name in endpoint.request or {} if name not in SUPPORTED_FIELDS]:
                raise ConfigurationError(
                    f"request: a local model takes only {', '.join(SUPPORTED_FIELDS)}, not {unknown[0]}."
                )
            return LocalProvider(str(endpoint.model_directory or endpoint.model_id))
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"The model {endpoint.model_id} needs {error.name}: install distill-pipeline with its "
            f"[{'litellm' if endpoint.is_litellm else 'local'}] extra, "
            "or set api_base and api_key for an OpenAI-compatible endpoint."
        ) from None
    return HttpProvider(endpoint)
