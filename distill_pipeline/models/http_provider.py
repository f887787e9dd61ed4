"""Send a request body to a provider over HTTP. An SDK would spend more CPU on a call than the agent does."""

import os
import socket
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
import msgspec
from yarl import URL

from distill_pipeline.core.records import INTERRUPTED
from distill_pipeline.core.settings.teachers import Endpoint
from distill_pipeline.core.text import to_json, to_strict_json
from distill_pipeline.models.apis import ANTHROPIC, CHAT
from distill_pipeline.models.apis.base import Body, EventSplitter, ModelApi
from distill_pipeline.models.errors import MALFORMED_BODY_ERRORS, ProviderError, get_embedded_status
from distill_pipeline.models.exchange import EventBuffer, ModelResponse, to_model_response

DEFAULT_API_BASES = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
ANTHROPIC_VERSION = "2023-06-01"
MIN_SECRET_LENGTH = 8
# Routers drop a connection that is silent for some minutes, as one is while a model reasons.
TCP_KEEPALIVE_SECONDS = 30

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def decode_body(data: bytes) -> Body:
    """Decode a JSON object. Lone surrogates and invalid UTF-8 become U+FFFD."""
    try:
        return _decode_object(data)
    except ValueError:
        return _decode_object(to_strict_json(data.decode(errors="replace").encode()))


class HttpProvider:
    def __init__(self, endpoint: Endpoint, api: ModelApi = CHAT) -> None:
        self._api = api
        self._model_id, api_base = endpoint.model_id, endpoint.api_base
        self._key = endpoint.api_key.get_secret_value().strip() if endpoint.api_key else ""
        if endpoint.is_litellm:  # its address and key default to the variables that LiteLLM reads
            prefix = endpoint.api.upper()
            self._model_id = self._model_id.split("/", 2)[2].removeprefix("responses/")
            api_base = api_base or os.environ.get(f"{prefix}_API_BASE") or os.environ.get(f"{prefix}_BASE_URL")
            self._key = self._key or os.environ.get(f"{prefix}_API_KEY", "").strip()
        url = URL(api_base or DEFAULT_API_BASES[endpoint.api])
        path = url.path.rstrip("/").removesuffix(CHAT.path).removesuffix(api.path)
        if endpoint.api == "anthropic":
            path = path.removesuffix("/v1") + "/v1"
        self._url = url.with_path(path + api.path, keep_query=True)

        self._headers = {"content-type": "application/json"}
        if self._key and endpoint.api != "anthropic":
            self._headers["authorization"] = f"Bearer {self._key}"
        if api is ANTHROPIC:
            self._headers |= {"anthropic-version": ANTHROPIC_VERSION} | ({"x-api-key": self._key} if self._key else {})
        self._configured_headers = {name.lower(): value.get_secret_value() for name, value in endpoint.headers.items()}

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Create the session at the first call, inside the event loop."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_create_keepalive_socket),
            headers=self._headers | self._configured_headers,
            timeout=aiohttp.ClientTimeout(sock_connect=20),
            proxy=None if proxy_bypass(self._url.host or "") else getproxies().get(self._url.scheme),
        )

    async def complete(
        self, body: Body, headers: Mapping[str, str] | None = None, events: EventBuffer | None = None
    ) -> ModelResponse:
        """Send `body` with the client's `headers`. If the response is a stream, relay it to `events`."""
        data = to_json(body | {"model": self._model_id})
        headers = {**headers, **self._configured_headers} if headers else None
        try:
            # A redirect would send the prompt, and some keys, to an address that nobody configured.
            async with self._session.post(self._url, data=data, headers=headers, allow_redirects=False) as response:
                if response.status == 200 and response.content_type == "text/event-stream":
                    return await self._read_stream(response, events)
                content = self._remove_key(await response.read())
        except aiohttp.ClientError as error:
            raise ProviderError(f"{type(error).__name__}: {error}") from None
        if response.status != 200:
            raise ProviderError(content.decode(errors="replace"), response.status, response.headers)
        try:
            return to_model_response(decode_body(content), response.headers)
        except MALFORMED_BODY_ERRORS:
            raise ProviderError(f"The response holds no reply: {content.decode(errors='replace')}") from None

    async def close(self) -> None:
        await self._session.close()

    async def _read_stream(self, response: aiohttp.ClientResponse, events: EventBuffer | None) -> ModelResponse:
        accumulator, splitter = self._api.create_accumulator(), EventSplitter()
        unsent: list[bytes] = []
        failure: ProviderError | None = None
        try:
            async for chunk in response.content.iter_any():
                for raw, data in splitter.feed(self._remove_key(chunk)):
                    if data == b"[DONE]":
                        accumulator.add_done_marker()
                    elif data:
                        accumulator.add_event(event := decode_body(data))
                        if error := event.get("error") or (event.get("type") == "error" and event):
                            raise ProviderError(data.decode(errors="replace"), get_embedded_status(error))
                        if event.get("usage") and event.get("choices") == [] and events and not events.includes_usage:
                            continue
                    unsent.append(raw)
                if events and unsent and not accumulator.is_ending:
                    events.append(b"".join(unsent))
                    unsent.clear()
        except ProviderError as error:
            failure = error
        except (aiohttp.ClientError, *MALFORMED_BODY_ERRORS) as error:
            if not accumulator.is_complete:
                failure = ProviderError(f"The provider's stream broke off. {type(error).__name__}: {error}")
        if not (failure or accumulator.is_complete):
            failure = ProviderError("The provider's stream ended before its last event.")
        try:
            if (body := accumulator.build_body()) is None:
                raise failure or ProviderError("The provider's stream holds no reply.")
            result = to_model_response(body)
        except MALFORMED_BODY_ERRORS as error:
            raise failure or ProviderError(f"The provider's stream holds no valid reply: {error}") from None
        if failure:
            result.finish_reason = INTERRUPTED
            unsent = [self._api.encode_error_event(failure.client_status, failure.details)]
        result.stream_tail = b"".join(unsent) if events else None
        return result

    def _remove_key(self, content: bytes) -> bytes:
        """Providers quote the key in their errors. Local servers take a key such as "x", which is no secret."""
        return content.replace(self._key.encode(), b"[API_KEY]") if len(self._key) >= MIN_SECRET_LENGTH else content


def _create_keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"):  # the second is macOS's name for the first
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), TCP_KEEPALIVE_SECONDS)
    return connection
