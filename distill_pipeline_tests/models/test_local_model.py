import asyncio
import subprocess
import sys

import pytest

from distill_pipeline.core.settings import Settings
from distill_pipeline.errors import PipelineError
from distill_pipeline.models.providers import open_provider
from distill_pipeline_tests.support.tiny_model import save_tiny_model

pytestmark = pytest.mark.slow
CHATS = [[{"role": "user", "content": "Count on. " * repeats}] for repeats in (1, 40, 3, 200, 40)]


def complete_twice(provider, bodies):
    async def both_rounds():
        rounds = [await asyncio.gather(*map(provider.complete, bodies)) for _ in range(2)]
        await provider.close()
        return rounds

    return asyncio.run(both_rounds())


@pytest.mark.parametrize("engine", ["cpu", "generate", "generate with little memory"])
def test_batched_and_cached_replies_equal_plain_generation(engine, monkeypatch):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaModel

    from distill_pipeline.models.local.generate_engine import GenerateEngine
    from distill_pipeline.models.local.provider import LocalProvider

    def forward(self, input_ids, *args, plain=LlamaModel.forward, **kwargs):
        if "memory" in engine and len(input_ids) > 2 and input_ids.shape[1] == 1:
            raise torch.OutOfMemoryError
        return plain(self, input_ids, *args, **kwargs)

    monkeypatch.setattr(LlamaModel, "forward", forward)
    directory = save_tiny_model("tiny")
    bodies = [{"messages": chat, "max_tokens": 6 + at} for at, chat in enumerate(CHATS)]
    sampled = {"messages": CHATS[0], "max_tokens": 6, "temperature": 1.5}
    first, second = complete_twice(
        LocalProvider(directory, None if engine == "cpu" else GenerateEngine), [*bodies, sampled]
    )
    tokenizer, model = AutoTokenizer.from_pretrained(directory), AutoModelForCausalLM.from_pretrained(directory)
    for at, chat in enumerate(CHATS):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**prompt, max_new_tokens=6 + at, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        assert first[at].content == second[at].content == tokenizer.decode(written, skip_special_tokens=True)
        assert first[at].finish_reason == "length"
    assert first[-1].content != second[-1].content


def test_stop_sequence_ends_answer_but_not_reasoning():
    template = "{{ messages[0].content }}{% if enable_thinking %}<think>{% endif %}"
    provider = open_provider(Settings(model_id=save_tiny_model("tiny", template)).teachers[0])
    bodies = [
        {"messages": CHATS[0], "max_tokens": 30, "stop": ["e"], "chat_template_kwargs": {"enable_thinking": thinks}}
        for thinks in (False, True)
    ]
    answer, thought = complete_twice(provider, bodies)[0]
    assert (answer.finish_reason, answer.output_tokens < 30) == ("stop", True)
    assert (thought.content, "e" in thought.reasoning, thought.output_tokens) == ("", True, 30)


def test_unsupported_request_field_is_rejected():
    with pytest.raises(PipelineError, match="not reasoning_effort"):
        open_provider(Settings(request={"reasoning_effort": "low"}).teachers[0])


def test_float32_layers_match_bfloat16_logits():
    import torch
    from transformers import AutoModelForCausalLM

    from distill_pipeline.models.local.precision import widen_linear_layers

    model = AutoModelForCausalLM.from_pretrained(save_tiny_model("tiny"), dtype=torch.bfloat16)
    model.lm_head.bias = torch.nn.Parameter(torch.randn(model.config.vocab_size, dtype=torch.bfloat16))
    tokens = torch.arange(100, 112).view(2, 6)
    expected = model(tokens).logits
    widen_linear_layers(model)
    assert model.lm_head.weight.dtype == torch.float32
    torch.testing.assert_close(model(tokens).logits, expected, atol=0.3, rtol=0)


def test_process_exits_without_leak_report():
    program = (
        "import distill_pipeline.definitions; from distill_pipeline.models.local.provider import LocalProvider; "
        f"LocalProvider({str(save_tiny_model('tiny'))!r})"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "leaked" not in ended.stderr
