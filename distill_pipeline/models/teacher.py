"""One model, and what the gateway learns about it: which APIs and parameters it accepts, and whether it accepts any."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable

from distill_pipeline.core.messages.parsing import is_complete_finish_reason
from distill_pipeline.core.settings.teachers import Endpoint
from distill_pipeline.core.storage import LogFunction
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.models.adaptations import STOP_CUTS_REASONING, Adaptation, apply_adaptations, find_adaptation
from distill_pipeline.models.apis import ANTHROPIC, CHAT, RESPONSES
from distill_pipeline.models.apis.base import Body, ModelApi
from distill_pipeline.models.errors import ProviderError
from distill_pipeline.models.exchange import ModelResponse
from distill_pipeline.models.http_provider import HttpProvider
from distill_pipeline.models.limits import AdaptiveThrottle
from distill_pipeline.models.prompt_truncation import TruncationDetector
from distill_pipeline.models.providers import Provider, open_provider

# Sends one body, with retries and within the limits.
SendFunction = Callable[[Body], Awaitable[ModelResponse]]

REJECTIONS_BEFORE_PROBE = 3
PROBE_MESSAGE = {"role": "user", "content": "Reply with the word OK."}
_TOOL_PARAMETERS = ("tool_choice", "parallel_tool_calls")
# By LiteLLM's name for a provider.
_NATIVE_APIS: dict[str, ModelApi] = {"openai": RESPONSES, "anthropic": ANTHROPIC}


class Teacher:
    def __init__(self, endpoint: Endpoint, concurrency: int, log: LogFunction) -> None:
        if endpoint.api_key_env and not endpoint.api_key:
            raise ConfigurationError(
                f"stronger_teachers: the variable in api_key_env of {endpoint.model_id} is not set."
            )
        self.endpoint = endpoint
        self.throttle = AdaptiveThrottle(concurrency)
        # The APIs that get a client's body untranslated. One is removed once the server shows that it lacks it.
        self.native_apis: set[ModelApi] = set()
        if endpoint.is_litellm:
            self.native_apis = {_NATIVE_APIS[endpoint.api]} if endpoint.api in _NATIVE_APIS else set()
        elif not endpoint.is_local:
            self.native_apis = {CHAT, RESPONSES, ANTHROPIC}
        self.answered_apis: set[ModelApi] = set()
        self._log = log
        self._providers: dict[ModelApi, Provider] = {}
        self._open_lock = asyncio.Lock()
        self._adaptations: dict[ModelApi, list[Adaptation]] = defaultdict(list)
        self._truncation_detector = TruncationDetector()
        # A complete reply has shown whether the server leaves reasoning in the content, where `stop` would cut it.
        self._is_reasoning_format_known = endpoint.is_local
        self._consecutive_rejections = 0
        self._rejections_before_probe = REJECTIONS_BEFORE_PROBE
        self._rejects_all = False
        self._probe_lock = asyncio.Lock()

    async def get_provider(self, api: ModelApi) -> Provider:
        """Return the provider for `api`. It is opened at the first call, so an unused model is never loaded."""
        if api not in self._providers:
            async with self._open_lock:
                if api not in self._providers:
                    self._providers[api] = await self._open_provider(api)
        return self._providers[api]

    async def _open_provider(self, api: ModelApi) -> Provider:
        if api is not CHAT:
            return HttpProvider(self.endpoint, api)
        if self.endpoint.is_local:
            self._log(f"Loading {self.endpoint.model_id}. The first time, it is downloaded.")
        return await asyncio.to_thread(open_provider, self.endpoint)

    async def close(self) -> None:
        for provider in self._providers.values():
            await provider.close()

    async def answer(self, api: ModelApi, requested: Body, send: SendFunction, sample: int) -> ModelResponse:
        """Send the `requested` body with the `request` setting and the adaptations applied."""
        body = self._merge_request_setting(requested)
        if isinstance(body.get("seed"), int):  # with one seed, a task's samples would all be the same
            body["seed"] += sample
        if api is not CHAT:
            return await self._send_adapted(api, body, send)
        try:
            response = await self._send_adapted(api, body, send)
        except ProviderError as error:
            if error.is_rejection:
                await self._classify_rejection(error, body, send)
            raise
        self._consecutive_rejections = 0
        if self._truncation_detector.is_truncated(body["messages"], response.input_tokens):
            raise ProviderError(
                f"The server of {self.endpoint.model_id} read only {response.input_tokens} tokens of a longer prompt. "
                "Give it a larger context window (for Ollama, OLLAMA_CONTEXT_LENGTH).",
                413,
            )
        self._cut_at_stop_sequences(response, requested.get("stop") or [])
        return response

    def _merge_request_setting(self, requested: Body) -> Body:
        """Return a new body. A configured field that is null or an empty list removes the client's."""
        body = dict(requested)
        for key, value in (self.endpoint.request or {}).items():
            if value in (None, []) or (key in _TOOL_PARAMETERS and not requested.get("tools")):
                body.pop(key, None)
            else:
                body[key] = value
        return body

    def _cut_at_stop_sequences(self, response: ModelResponse, stop: str | list[str]) -> None:
        for sequence in [stop] if isinstance(stop, str) else stop:
            if sequence and sequence in response.content:
                response.content = response.content.partition(sequence)[0]
                response.replace_body({})
                # The turn ended there, unless the text is reasoning that was cut off before its closing tag.
                is_stop_unsafe = not self._is_reasoning_format_known or STOP_CUTS_REASONING in self._adaptations[CHAT]
                if response.reasoning or not is_stop_unsafe:
                    response.finish_reason = "stop"

    async def _send_adapted(self, api: ModelApi, body: Body, send: SendFunction) -> ModelResponse:
        # An adaptation is kept only once it has led to a reply: an error may merely quote its task.
        tentative: list[Adaptation] = []
        while True:
            first_call = [] if self._is_reasoning_format_known else [STOP_CUTS_REASONING]
            sent = apply_adaptations(body, self._adaptations[api] + tentative + first_call)
            try:
                response = await send(sent)
            except ProviderError as error:
                if not (adaptation := find_adaptation(error, sent)):
                    raise
                tentative.append(adaptation)
                continue
            self.answered_apis.add(api)
            self._keep_adaptations(api, tentative)
            if not body.get("stop") or self.endpoint.is_local or not self._may_be_stopped_in_reasoning(sent, response):
                return response

    def _may_be_stopped_in_reasoning(self, sent: Body, response: ModelResponse) -> bool:
        """Learn from `response` whether `stop` is safe to send, and return whether the call must be repeated."""
        is_complete = is_complete_finish_reason(response.finish_reason)
        is_stopped_in_reasoning = "stop" in sent and is_complete and bool(response.reasoning) and response.is_empty
        if is_stopped_in_reasoning or response.is_reasoning_inline:
            self._keep_adaptations(CHAT, [STOP_CUTS_REASONING])
        self._is_reasoning_format_known |= bool(response.reasoning) or (is_complete and not response.is_empty)
        # Where the chat template writes the opening tag, reasoning that was cut short looks like an answer.
        is_ambiguous = STOP_CUTS_REASONING in self._adaptations[CHAT] and not (response.reasoning or response.refusal)
        return is_stopped_in_reasoning or ("stop" in sent and is_ambiguous)

    def _keep_adaptations(self, api: ModelApi, adaptations: list[Adaptation]) -> None:
        for adaptation in adaptations:
            if adaptation not in self._adaptations[api]:
                self._adaptations[api].append(adaptation)
                self._log(f"{self.endpoint.model_id} {adaptation.description}")

    async def _classify_rejection(self, error: ProviderError, body: Body, send: SendFunction) -> None:
        """Set `error.is_fatal` if the same request without its task is rejected too. The message cannot show that."""
        if "/v1/responses" in error.message:
            error.remedy = 'Set model_id = "litellm/openai/responses/NAME" to use the Responses API.'
        if error.suggests_wrong_setup and not self.answered_apis:
            error.is_fatal = True
            return
        async with self._probe_lock:
            self._consecutive_rejections += 1
            # A 403 is about the key, or about one prompt that a filter blocks.
            is_probe_due = self._consecutive_rejections >= self._rejections_before_probe or (
                error.status == 403 and not self.answered_apis
            )
            if is_probe_due and not self._rejects_all:
                self._rejections_before_probe *= 4  # a probe that passes is paid for
                system = [message for message in body["messages"] if message.get("role") == "system"]
                probe = {key: value for key, value in body.items() if not key.startswith("stream")}
                try:
                    await self._send_adapted(CHAT, probe | {"messages": [*system, PROBE_MESSAGE]}, send)
                except ProviderError as probe_error:
                    self._rejects_all = probe_error.is_rejection or probe_error.is_fatal
        if self._rejects_all:
            error.is_fatal = True
            error.remedy = error.remedy or "Every request is rejected, whatever its task; check `request` too."
