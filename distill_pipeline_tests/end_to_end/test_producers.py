"""What real tools log about a run against a loopback provider is read back as what went over the wire."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from distill_pipeline_tests.support.pipeline import BIN, make_tool_call, read_dataset_rows, release_dataset
from distill_pipeline_tests.support.provider import text

pytestmark = pytest.mark.slow

OPENINFERENCE = """
import sys
from google.protobuf.json_format import MessageToJson
from openinference.instrumentation.smolagents import SmolagentsInstrumentor
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from smolagents import CodeAgent, OpenAIModel

tracer, spans = TracerProvider(), InMemorySpanExporter()
tracer.add_span_processor(SimpleSpanProcessor(spans))
SmolagentsInstrumentor().instrument(tracer_provider=tracer)
for left in (1, 5):
    CodeAgent([], OpenAIModel("teacher", api_base=sys.argv[1], api_key="none")).run(f"Add {left} and 2.")
open("log/spans.json", "w").write(MessageToJson(encode_spans(spans.get_finished_spans())))
"""
LITELLM = """
import json, sys, threading
import litellm
from litellm.integrations.custom_logger import CustomLogger

logged = threading.Semaphore(0)

class ToFile(CustomLogger):
    def log_success_event(self, kwargs, *_, **__):
        with open("log/calls.jsonl", "a") as file:
            file.write(json.dumps(kwargs["standard_logging_object"], default=str) + "\\n")
        logged.release()

litellm.callbacks = [ToFile()]
tools = [{"type": "function", "function": {"name": "stock", "parameters": {"type": "object", "properties": {}}}}]
for question in ("How many bolts?", "How many nuts?"):
    messages = [{"role": "system", "content": "Use the tools."}, {"role": "user", "content": question}]
    while messages[-1]["role"] != "assistant":
        options = {"api_base": sys.argv[1], "api_key": "none", "tools": tools}
        reply = litellm.completion("openai/teacher", list(messages), **options).choices[0].message
        assert logged.acquire(timeout=60)
        messages.append(reply.model_dump(exclude_none=True))
        for call in reply.tool_calls or []:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": f"{call.function.arguments}: 12"})
"""
INSPECT = '''
import sys
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, system_message, use_tools
from inspect_ai.tool import tool

@tool
def stock():
    async def execute(part: str):
        """How many of a part there are.

        Args:
            part: Its name.
        """
        return f"{part}: 12" + " and a long remark," * 20
    return execute

samples = [Sample(f"How many {part}?", target="12") for part in ("bolts", "nuts")]
task = Task(samples, solver=[system_message("Use the tools."), use_tools(stock()), generate()], scorer=includes())
eval(task, "openai-api/local/teacher", model_base_url=sys.argv[1], log_dir="log", display="none")
'''
NEEDS = {
    INSPECT: ["inspect-ai==0.3.299", f"openai=={version('openai')}"],
    OPENINFERENCE: [
        "openinference-instrumentation-smolagents==0.1.43",
        "opentelemetry-exporter-otlp-proto-common==1.46.2",
        *(f"{name}=={version(name)}" for name in ("smolagents", "openai")),
    ],
}


def with_tools(request):
    step = sum(message["role"] == "assistant" for message in request["messages"])
    if step == 2:
        return {"content": "There are 12.", "reasoning_content": "I have them."}
    parts = [["bolt", "nut"], ["screw"]][step]
    calls = [make_tool_call(f"call_{part}", "stock", json.dumps({"part": part})) for part in parts]
    return {"content": f"Step {step}.", "tool_calls": calls, "finish_reason": "tool_calls"}


def read_back(provider, script, **source):
    Path("log").mkdir()
    offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LOCAL_API_KEY": "none", "XDG_DATA_HOME": str(Path.cwd())}
    Path("produce.py").write_text(script)
    python = [sys.executable]
    if packages := NEEDS.get(script):  # in an environment of their own, since they want older libraries than ours
        isolated = [BIN / "uv", "run", "--quiet", "--no-project", "--isolated", "--python", sys.executable]
        python = [*isolated, *(f"--with={package}" for package in packages), "python"]
    subprocess.run([*python, "produce.py", f"{provider.url}/v1"], env=os.environ | offline, check=True)
    assert not release_dataset(sources=[{"path": "log", **source}], redact=False).manifest.rejected


def sent(message):
    calls = [
        (call["id"], call["function"]["name"], call["function"]["arguments"])
        for call in message.get("tool_calls") or []
    ]
    calls = [(*names, json.loads(own) if isinstance(own, str) else own) for *names, own in calls]
    return message["role"], text(message).strip(), calls, message.get("tool_call_id")


@pytest.mark.parametrize(
    ("script", "source"), [(LITELLM, {"all_good": True}), (INSPECT, {})], ids=["litellm", "inspect"]
)
def test_conversations_with_tools(provider, script, source):
    provider.script = with_tools
    read_back(provider, script, **source)
    last_calls = [(request, reply) for request, reply in provider.paid if "tool_calls" not in reply]
    wire = [[*request["messages"], {"role": "assistant", **reply}] for request, reply in last_calls]
    published = read_dataset_rows("tools")
    assert len(wire) == 2
    assert sorted(list(map(sent, row["messages"])) for row in published) == sorted(list(map(sent, one)) for one in wire)
    for row in published:
        assert [tool["function"]["name"] for tool in row["tools"]] == ["stock"]
        assert (sum(row["is_target"]), row["messages"][-1]["reasoning_content"]) == (3, "I have them.")


def test_smolagents_with_openinference(provider):
    read_back(provider, OPENINFERENCE, all_good=True)
    wire = [[{"role": item["role"], "content": item["content"]} for item in call] for call in provider.conversations()]
    expected = [[*first[:2], closed(first[2]), second[3], closed(second[4])] for first, second in (wire[:2], wire[2:])]
    assert sorted((row["messages"] for row in read_dataset_rows()), key=str) == sorted(expected, key=str)


def closed(reply):
    return reply | {"content": f"{reply['content']}</code>"}
