"""Answer chat requests with a model in this process: text to tokens, an engine, and tokens to text."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from distill_pipeline.core.messages.apis.bodies import parse_request
from distill_pipeline.core.messages.parsing import read_reply
from distill_pipeline.core.messages.rendering import to_turns
from distill_pipeline.core.messages.trajectory import MEDIA_PLACEHOLDER
from distill_pipeline.errors import ConfigurationError
from distill_pipeline.models.errors import ProviderError
from distill_pipeline.models.exchange import ModelResponse
from distill_pipeline.models.local.cpu_engine import CpuEngine
from distill_pipeline.models.local.engine import Engine, Generation
from distill_pipeline.models.local.generate_engine import GenerateEngine
from distill_pipeline.models.local.precision import cpu_has_bfloat16, widen_linear_layers

DEFAULT_MAX_TOKENS = 256
SUPPORTED_FIELDS = ("temperature", "max_tokens", "stop", "chat_template_kwargs")


class LocalProvider:
    def __init__(self, model_id: str, engine_class: Callable[[Any], Engine] | None = None) -> None:
        transformers.logging.set_verbosity_error()  # its advice is for its callers, not for the pipeline's users
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(model_id)
            model = AutoModelForCausalLM.from_pretrained(model_id)
        except (OSError, ValueError) as error:
            raise ConfigurationError(
                f"With no api_base or api_key, '{model_id}' is taken as a local model, and it cannot be loaded: {error}"
            ) from None
        if accelerator := torch.accelerator.current_accelerator(check_available=True):
            model.to(accelerator)
        elif not cpu_has_bfloat16():
            widen_linear_layers(model)
        eos_ids = model.generation_config.eos_token_id
        self._end_tokens = {self._tokenizer.eos_token_id, *(eos_ids if isinstance(eos_ids, list) else [eos_ids])}
        self._context_length = getattr(model.config, "max_position_embeddings", None)
        uses_cpu_engine = not accelerator and CpuEngine.supports(model)
        self._engine = (engine_class or (CpuEngine if uses_cpu_engine else GenerateEngine))(model)

    async def complete(self, body: dict[str, Any]) -> ModelResponse:
        sent: dict[str, Any] = {"max_tokens": body.get("max_completion_tokens") or DEFAULT_MAX_TOKENS}
        sent |= {name: body[name] for name in SUPPORTED_FIELDS if body.get(name) is not None}
        prompt = self._encode_prompt(body)
        # Some templates open the model's reasoning themselves.
        opening = "<think>" if self._tokenizer.decode(prompt[-8:]).rstrip().endswith("<think>") else ""
        stops = [stop] if isinstance(stop := sent.get("stop", []), str) else stop

        def decode_reply(tokens: list[int]) -> ModelResponse:
            message = read_reply({"content": opening + self._tokenizer.decode(tokens, skip_special_tokens=True)})
            has_ended = tokens[-1] in self._end_tokens or any(sequence in message.text for sequence in stops)
            return ModelResponse(
                content=message.text,
                reasoning=message.reasoning,
                finish_reason="stop" if has_ended else "length",
                sent=sent,
                input_tokens=len(prompt),
                output_tokens=len(tokens),
            )

        generation = Generation(
            prompt,
            sent.get("temperature", 0),
            sent["max_tokens"],
            lambda tokens: decode_reply(tokens).finish_reason == "stop",
        )
        await self._engine.run(generation)
        return decode_reply(generation.tokens)

    async def close(self) -> None:
        self._engine.close()

    def _encode_prompt(self, body: dict[str, Any]) -> list[int]:
        request = parse_request(body)
        assert request
        if any(MEDIA_PLACEHOLDER in message.text for message in request.messages):
            raise ProviderError("The prompt has an image or other media, and a local model takes only text.", 422)
        # Tool calls and results are tokens as text. The schemas are too, unless the template writes them itself.
        template_tools = request.tools if "tools" in str(self._tokenizer.chat_template) else []
        turns = to_turns(request.messages, [] if template_tools else request.tools)
        options = {"tools": template_tools or None, "add_generation_prompt": True}
        options |= body.get("chat_template_kwargs") or {}
        try:
            prompt = self._tokenizer.apply_chat_template(turns, return_dict=False, **options)
        except Exception as error:  # chat templates raise what they like
            raise ProviderError(f"{type(error).__name__}: {error}", 422) from None
        if self._context_length and len(prompt) >= self._context_length:
            raise ProviderError(
                f"The prompt has {len(prompt)} tokens, and the model takes {self._context_length}.", 422
            )
        return prompt
