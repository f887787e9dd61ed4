"""The one path to a model: translation, limits, the budget, and the only layer of retries."""

import asyncio
import random
import re
from dataclasses import dataclass
from functools import partial

import tenacity

from distill_pipeline.core.records import INTERRUPTED, SMOLAGENTS_API
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import LogFunction
from distill_pipeline.models.apis import APIS, CHAT
from distill_pipeline.models.apis.base import Body, ModelApi
from distill_pipeline.models.apis.chat import requests_usage
from distill_pipeline.models.budget import Budget
from distill_pipeline.models.errors import TIMED_OUT, GatewayStoppedError, ProviderError
from distill_pipeline.models.exchange import EventBuffer, ModelRequest, ModelResponse, estimate_tokens
from distill_pipeline.models.http_provider import MIN_SECRET_LENGTH, HttpProvider
from distill_pipeline.models.limits import AttemptTimeout, RateLimit
from distill_pipeline.models.litellm_provider import CLIENT_FIELDS
from distill_pipeline.models.prices import compute_cost_usd
from distill_pipeline.models.teacher import Teacher
from distill_pipeline.models.translation import translate_request
from distill_pipeline.recording.text_tool_calls import extract_tool_calls

MAX_BACKOFF_SECONDS = 30
# A local model has no default of its own. Later samples must differ from the first, greedy one.
LOCAL_RESAMPLING_TEMPERATURE = 0.7
# Finish reasons that blame the server, so that a retry can help. With any other the reply is passed on.
_SERVER_FAILURE = re.compile(rf"error|abort|resource|timeout|overload|cancel|failed|{INTERRUPTED}", re.IGNORECASE)
_MISSING_ROUTE_STATUSES = (404, 405, 501)
_NOT_PARAMETERS = frozenset({"model", "messages", "input", "system", "instructions", "tools"})
_NOT_FOR_STUDENTS = frozenset({"tools", "tool_choice", "parallel_tool_calls", "stream", "stream_options"})


@dataclass
class _Call:
    teacher: Teacher
    request: ModelRequest
    timeout: AttemptTimeout
    sample: int
    events: EventBuffer | None = None

    @property
    def has_relayed_events(self) -> bool:
        """Whether a client may hold part of a reply, after which the call cannot be retried."""
        return bool(self.events and self.events.chunks)


class Gateway:
    def __init__(self, settings: Settings, concurrency: int, log: LogFunction = print) -> None:
        self.budget = Budget(settings)
        self.retries = 0
        self.is_stopped = False
        self._log = log
        self._temperature, self._max_tokens = settings.temperature, settings.max_tokens
        self._max_retries = settings.max_retries
        self._secrets = [secret for secret in settings.secrets if len(secret) >= MIN_SECRET_LENGTH]
        self._request_limit = RateLimit(settings.requests_per_minute, settings.shard_count)
        self._token_limit = RateLimit(settings.tokens_per_minute, settings.shard_count)
        self._teachers = [Teacher(endpoint, concurrency, log) for endpoint in settings.teachers]
        self._models_by_purpose: dict[str, Teacher] = {}
        for purpose, endpoint in settings.auxiliary_models.items():
            same = [teacher for teacher in self._teachers if teacher.endpoint == endpoint]
            self._models_by_purpose[purpose] = same[0] if same else Teacher(endpoint, concurrency, log)

    async def close(self) -> None:
        for teacher in {*self._teachers, *self._models_by_purpose.values()}:
            await teacher.close()

    async def call(
        self, request: ModelRequest, timeout: AttemptTimeout, sample: int, events: EventBuffer | None = None
    ) -> ModelResponse:
        """Send `request`, and relay a streamed response to `events`.

        `sample` numbers a teacher's attempts at one task, from 0. Raises GatewayStoppedError, ProviderError,
        and ConfigurationError for a model that cannot be loaded.
        """
        call = _Call(self._get_teacher(request), request, timeout, sample, events)
        try:
            response = await self._route(call, APIS[request.api])
        except ProviderError as error:
            error.model_id = call.teacher.endpoint.model_id
            raise
        response.content, response.reasoning = self.remove_keys(response.content), self.remove_keys(response.reasoning)
        response.model_id = call.teacher.endpoint.model_id
        return response

    def remove_keys(self, text: str) -> str:
        """Replace each configured key in `text`. Providers quote the key in their errors."""
        for secret in self._secrets:
            text = text.replace(secret, "[API_KEY]")
        return text

    def _get_teacher(self, request: ModelRequest) -> Teacher:
        return self._models_by_purpose.get(request.purpose) or self._teachers[request.teacher]

    async def _route(self, call: _Call, api: ModelApi) -> ModelResponse:
        """Pass the body through if the teacher serves `api`, and translate it otherwise."""
        teacher, body = call.teacher, call.request.body
        if api is CHAT:
            return await self._call_chat(call, body)
        is_route_missing = False
        if api in teacher.native_apis and call.request.student_turns is None:
            try:
                return await self._call_teacher(call, api, body)
            except ProviderError as error:
                is_route_missing = error.status in _MISSING_ROUTE_STATUSES and api not in teacher.answered_apis
                if not is_route_missing:
                    raise
        call.events, model_id = None, teacher.endpoint.model_id
        # In a thread, because importing LiteLLM takes seconds.
        body, translate_response = await asyncio.to_thread(
            translate_request, api, call.request.expanded_body or body, model_id
        )
        response = await self._call_chat(call, body)
        if is_route_missing and api in teacher.native_apis:
            teacher.native_apis.remove(api)
            self._log(f"{model_id} does not serve /v1{api.path}. Such calls are translated to Chat Completions.")
        completion = response.to_chat_completion(model_id) if response.is_reasoning_inline else response.body
        response.replace_body(translate_response(completion))
        return response

    async def _call_chat(self, call: _Call, body: Body) -> ModelResponse:
        request, endpoint = call.request, call.teacher.endpoint
        has_tools, is_http_client = bool(body.get("tools")), request.api != SMOLAGENTS_API
        if request.student_turns is not None:
            body = {key: body[key] for key in body.keys() - _NOT_FOR_STUDENTS} | {"messages": request.student_turns}
        if is_http_client and endpoint.is_litellm:
            body = {key: body[key] for key in body.keys() & CLIENT_FIELDS}
        if body.get("stream") and not requests_usage(body):
            body = body | {"stream_options": {"include_usage": True}}
        if body.get("stop"):  # the reply may have to be cut or requested again
            call.events = None
        response = await self._call_teacher(call, CHAT, body)
        if has_tools and (request.student_turns is not None or endpoint.is_local):
            text, tool_calls = extract_tool_calls(response.content)
            if tool_calls:
                response.content, response.tool_calls = text, tool_calls
                response.replace_body({})
        if not (is_http_client and response.body):
            response.replace_body(response.to_chat_completion(endpoint.model_id) if is_http_client else {})
        return response

    async def _call_teacher(self, call: _Call, api: ModelApi, body: Body) -> ModelResponse:
        defaults: Body = {}
        if self._temperature is not None:
            defaults["temperature"] = self._temperature
        elif call.sample and call.teacher.endpoint.is_local:
            defaults["temperature"] = LOCAL_RESAMPLING_TEMPERATURE
        if self._max_tokens and not any(map(body.get, api.max_tokens_keys)):
            defaults[api.max_tokens_keys[0]] = self._max_tokens
        body = body | {key: value for key, value in defaults.items() if body.get(key) is None}
        return await call.teacher.answer(api, body, partial(self._send_with_retries, call, api), call.sample)

    async def _send_with_retries(self, call: _Call, api: ModelApi, body: Body) -> ModelResponse:
        try:  # outside tenacity, whose setup costs as much CPU as the HTTP request
            return await self._send_once(call, api, body)
        except ProviderError as error:
            unhandled_errors, error_count = [error], 0

        async def send_again() -> ModelResponse:
            if unhandled_errors:
                raise unhandled_errors.pop()
            return await self._send_once(call, api, body)

        def is_retryable(error: BaseException) -> bool:
            return isinstance(error, ProviderError) and error.is_transient and not call.has_relayed_events

        def should_stop(state: tenacity.RetryCallState) -> bool:
            nonlocal error_count
            error = _get_error(state)
            error_count += not error.is_throttle
            if (state.seconds_since_start or 0) > error.longest_wait_seconds:
                error.is_fatal = error.may_be_out_of_credit
                return True
            return error_count > self._max_retries or state.upcoming_sleep > error.longest_wait_seconds

        def before_sleep(state: tenacity.RetryCallState) -> None:
            self.retries += 1
            if _get_error(state).is_throttle:
                call.teacher.throttle.slow_down(state.upcoming_sleep)

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(is_retryable),
            wait=_compute_backoff_seconds,
            stop=should_stop,
            before_sleep=before_sleep,
            reraise=True,
        )
        return await retrying(send_again)

    async def _send_once(self, call: _Call, api: ModelApi, body: Body) -> ModelResponse:
        """Make one try. Every response is charged, also one that is then discarded."""
        estimate = estimate_tokens(body)
        self._raise_if_stopped()
        await self._request_limit.acquire(1)
        await self._token_limit.acquire(estimate)
        response = await self._complete(call, api, body)
        response.sent = {key: value for key, value in (response.sent or body).items() if key not in _NOT_PARAMETERS}
        response.input_tokens = response.input_tokens or estimate
        if not response.output_tokens or response.finish_reason == INTERRUPTED:  # the final count never came
            output = [response.reasoning, response.content, response.tool_calls]
            response.output_tokens = max(response.output_tokens, estimate_tokens(output))
        if response.usd is None:
            tier = response.service_tier or str(body.get("service_tier") or "")
            response.usd = compute_cost_usd(call.teacher.endpoint, response.token_usage, tier)
        self.budget.charge(call.request, response)
        await self._token_limit.acquire(response.input_tokens + response.output_tokens - estimate)
        if _SERVER_FAILURE.search(response.finish_reason) and not call.has_relayed_events:
            raise ProviderError(f"The provider broke off its reply with '{response.finish_reason}'.")
        return response

    async def _complete(self, call: _Call, api: ModelApi, body: Body) -> ModelResponse:
        teacher = call.teacher
        provider = await teacher.get_provider(api)
        async with teacher.throttle:
            self._raise_if_stopped()
            if teacher.endpoint.is_local:  # its time is mostly the wait for others in the batch
                return await provider.complete(body)
            try:
                async with call.timeout.running():
                    if isinstance(provider, HttpProvider):
                        headers = call.request.headers if api.name == call.request.api else None
                        response = await provider.complete(body, headers, call.events)
                    else:
                        response = await provider.complete(body)
            except TimeoutError:
                raise ProviderError("The provider did not answer within task_timeout.", TIMED_OUT) from None
            teacher.throttle.speed_up()
            return response

    def _raise_if_stopped(self) -> None:
        if self.is_stopped or (self.budget.has_cap and self.budget.get_used_fraction() >= 1):
            raise GatewayStoppedError


def _get_error(state: tenacity.RetryCallState) -> ProviderError:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, ProviderError)
    return error


def _compute_backoff_seconds(state: tenacity.RetryCallState) -> float:
    retry_after = _get_error(state).retry_after
    if retry_after is not None and retry_after > 0:
        return retry_after
    return min(MAX_BACKOFF_SECONDS, 0.25 * 2 ** min(state.attempt_number, 10)) * random.uniform(0.5, 1)
