"""Route, authenticate and answer HTTP requests. A `GatewayClient` decides what a key may do."""

import asyncio
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from aiohttp import web
from xxhash import xxh3_128_intdigest

from distill_pipeline.core.text import to_json
from distill_pipeline.errors import PipelineError
from distill_pipeline.models.apis import ANTHROPIC, CHAT, RESPONSES
from distill_pipeline.models.apis.base import Body, ModelApi
from distill_pipeline.models.apis.chat import requests_usage
from distill_pipeline.models.errors import GatewayStoppedError, InvalidRequestError, ProviderError
from distill_pipeline.models.exchange import EventBuffer, ModelRequest, ModelResponse, estimate_tokens
from distill_pipeline.models.http_provider import decode_body
from distill_pipeline.models.server.call_table import CallTable, PendingCall

logger = logging.getLogger(__name__)

HOST = "127.0.0.1"
MAX_BODY_BYTES = 64 << 20
# A stream that has been silent for this long gets a comment, which resets the client's read timeout.
KEEP_ALIVE_SECONDS = 15
_PATH = re.compile(r"(?:/runs/(?P<run_id>[\w.:@=+-]{1,128}))?(?:/v1)*(?P<route>/.*)?", re.ASCII | re.DOTALL)
_APIS_BY_PATH: dict[str, ModelApi] = {api.path: api for api in (CHAT, RESPONSES, ANTHROPIC)}
_TOKEN_COUNT_PATHS = ("/messages/count_tokens", "/responses/input_tokens")
_FORWARDED_HEADERS = ("anthropic-version", "anthropic-beta", "openai-beta")
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}


class GatewayClient(Protocol):
    """The holder of one key. `run_id` is the one in the URL, or empty."""

    model_ids: list[str]

    async def complete(self, run_id: str, request: ModelRequest, events: EventBuffer | None) -> ModelResponse: ...

    def post_outcome(self, run_id: str, body: Body) -> None: ...


class GatewayServer:
    def __init__(self, remove_keys: Callable[[str], str]) -> None:
        """`remove_keys` removes the teachers' keys from an error message."""
        self.clients: dict[str, GatewayClient] = {}  # by key
        self.url = ""
        self._remove_keys = remove_keys
        self._calls = CallTable()
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        application.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)

    async def start(self, port: int = 0) -> None:
        """Listen on `port`, or on a free one."""
        await self._runner.setup()
        await web.TCPSite(self._runner, HOST, port, backlog=4096).start()
        self.url = f"http://{HOST}:{self._runner.addresses[0][1]}"

    async def drain(self) -> None:
        """Reject new calls, and wait until those in flight are recorded."""
        for site in self._runner.sites:
            await site.stop()
        self.clients.clear()
        await self.wait_for_calls()

    @property
    def has_calls(self) -> bool:
        return bool(self._calls.get_tasks())

    async def wait_for_calls(self) -> None:
        await asyncio.gather(*self._calls.get_tasks(), return_exceptions=True)

    async def close(self) -> None:
        for task in self._calls.get_tasks():
            task.cancel()
        await self._runner.cleanup()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        match = _PATH.fullmatch(request.path)
        run_id, route = (match["run_id"] or "", (match["route"] or "").rstrip("/")) if match else ("", "?")
        is_anthropic = route.startswith(ANTHROPIC.path) or "anthropic-version" in request.headers
        api = _APIS_BY_PATH.get(route) or (ANTHROPIC if is_anthropic else CHAT)
        try:
            if not route and request.method in ("GET", "HEAD"):  # clients check that the address answers
                return _build_json_response({"status": "ok"})
            client = self._authenticate(request)
            if request.method == "GET" and route.startswith("/models"):
                return _build_json_response(_describe_models(client.model_ids, is_list=route == "/models"))
            if request.method == "POST" and route in _APIS_BY_PATH:
                return await self._serve_call(request, client, run_id, api)
            if request.method == "POST" and route in _TOKEN_COUNT_PATHS:
                return _build_json_response({"input_tokens": estimate_tokens(_decode(await _read_body(request)))})
            if request.method == "POST" and route == "/outcome" and run_id:
                client.post_outcome(run_id, _decode(await _read_body(request)))
                return _build_json_response({"run_id": run_id})
            routes = ", ".join(f"/v1{path}" for path in _APIS_BY_PATH)
            message = f"The gateway has no {request.method} {request.path}. It serves POST {routes}"
            raise InvalidRequestError(f"{message}, also under /runs/RUN_ID (letters, digits and _.:@=+-).", 404)
        except Exception as error:
            status, details = self._describe_error(error)
            # The gateway has done the retrying. SDKs obey this header.
            return _build_json_response(api.build_error(status, details), status, {"x-should-retry": "false"})

    def _authenticate(self, request: web.Request) -> GatewayClient:
        for header in ("authorization", "x-api-key", "api-key"):
            if client := self.clients.get(request.headers.get(header, "").rpartition(" ")[2]):
                return client
        raise InvalidRequestError("The gateway's API key is missing, wrong or expired.", 401)

    async def _serve_call(
        self, request: web.Request, client: GatewayClient, run_id: str, api: ModelApi
    ) -> web.StreamResponse:
        data = await _read_body(request)
        body = _decode(data)
        if not isinstance(body.get(api.prompt_key), list | str if api is RESPONSES else list):
            raise InvalidRequestError(f"`{api.prompt_key}` is missing, or is not a list.")
        if body.get("background"):
            raise InvalidRequestError("A `background` response cannot be recorded.")
        key = (client, run_id, api, xxh3_128_intdigest(data))
        is_marked_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        if not (call := self._calls.find_original(key, is_marked_retry)):
            headers = {name: request.headers[name] for name in _FORWARDED_HEADERS if name in request.headers}
            events = EventBuffer(requests_usage(body)) if body.get("stream") else None
            model_request = ModelRequest("agent", body, api=api.name, headers=headers)
            call = self._calls.start(key, client.complete(run_id, model_request, events), events)
        call.clients.append(request)
        if call.events:
            return await self._stream(request, call, call.events, api, body)
        return _build_json_response((await asyncio.shield(call.task)).body)

    async def _stream(
        self, request: web.Request, call: PendingCall, events: EventBuffer, api: ModelApi, body: Body
    ) -> web.StreamResponse:
        def encode_tail() -> bytes:
            result = call.task.result()
            return api.encode_stream(result.body, body) if result.stream_tail is None else result.stream_tail

        if not (events.chunks or call.task.done()):
            await events.wait(KEEP_ALIVE_SECONDS)
        if call.task.done():  # an error can still have its own status
            return web.Response(body=b"".join([*events.chunks, encode_tail()]), headers=_STREAM_HEADERS)
        response, sent_count = web.StreamResponse(headers=_STREAM_HEADERS), 0
        with suppress(ConnectionError):
            await response.prepare(request)
            while not call.task.done():
                unsent, sent_count = events.chunks[sent_count:], len(events.chunks)
                await response.write(b"".join(unsent) or b": keep-alive\n\n")
                if sent_count == len(events.chunks) and not call.task.done():
                    await events.wait(KEEP_ALIVE_SECONDS)
            try:
                tail = encode_tail()
            except Exception as error:
                tail = api.encode_error_event(*self._describe_error(error))
            await response.write_eof(b"".join([*events.chunks[sent_count:], tail]))
        return response

    def _describe_error(self, error: Exception) -> tuple[int, Body]:
        """Return the status and the details that a client gets for `error`."""
        if isinstance(error, ProviderError):
            return error.client_status, error.details | {
                "message": self._remove_keys(f"{error.remedy} {error.message}").strip()
            }
        if isinstance(error, InvalidRequestError):
            return error.status, {"message": str(error)}
        if isinstance(error, GatewayStoppedError):
            return 402, {"message": str(error) or "The gateway starts no more calls: its budget is spent."}
        if not isinstance(error, PipelineError | ConnectionError):
            logger.error("The gateway failed on a request.", exc_info=error)
        return 500, {"message": self._remove_keys(str(error))}


async def _read_body(request: web.Request) -> bytes:
    if (request.content_length or 0) <= MAX_BODY_BYTES:
        with suppress(web.HTTPRequestEntityTooLarge):  # a chunked or compressed body
            return await request.read()
    raise InvalidRequestError(f"The request body is larger than {MAX_BODY_BYTES >> 20} MiB.", 413)


def _decode(data: bytes) -> Body:
    try:
        return decode_body(data)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"The request body is not a JSON object: {error}") from None


def _build_json_response(body: Body, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=to_json(body), status=status, headers=headers, content_type="application/json")


def _describe_models(model_ids: list[str], is_list: bool) -> Body:
    """Return a body with the keys that both OpenAI's and Anthropic's SDKs read."""
    common = {"object": "model", "type": "model", "created": 0, "created_at": "1970-01-01T00:00:00Z", "owned_by": ""}
    models = [common | {"id": model_id, "display_name": model_id} for model_id in model_ids]
    return {"object": "list", "data": models, "has_more": False} if is_list else models[0]
