"""Real agents and clients send images. The rows must hold the pixels that the provider received."""

import re
import shutil
import sys
from pathlib import Path

import PIL.Image
import pytest
import requests
from smolagents import OpenAIModel, ToolCallingAgent, tool

from distill_pipeline.core.images.records import remove_recorded_image_ids
from distill_pipeline.core.records import RecordedMessage
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.models.exchange import ModelRequest, ModelResponse, estimate_tokens
from distill_pipeline.models.session import GatewaySession
from distill_pipeline.recording import Recorder
from distill_pipeline.recording.call_log import CallLog
from distill_pipeline_tests.models.test_http_gateway import KEY, run_gateway
from distill_pipeline_tests.support.api_provider import ApiProvider, Reply
from distill_pipeline_tests.support.images import (
    WITH_VISION,
    decode_pixels,
    list_row_pixels,
    list_wire_pixels,
    make_image,
    make_image_part,
    read_vision_pixels,
    to_base64,
    to_data_url,
)
from distill_pipeline_tests.support.pipeline import (
    RECORDS,
    build_curated_table,
    read_dataset_rows,
    release_dataset,
    run_agents,
    write_lines,
)
from distill_pipeline_tests.support.provider import code, native_call, step_of

CAT, DOG = make_image(1), make_image(2)

BROWSER_AGENT = '''
import PIL.Image
from smolagents import CodeAgent, tool

def build_agent(model, task):
    screenshots = []

    @tool
    def scroll() -> PIL.Image.Image:
        """Scrolls down, and returns a screenshot."""
        screenshots.append(PIL.Image.new("RGB", (8, 8), (len(screenshots), 0, 0)))
        return screenshots[-1]

    def attach_screenshot(step):
        step.observations_images = screenshots[-1:]

    return CodeAgent(tools=[scroll], model=model, step_callbacks=[attach_screenshot])
'''


@pytest.mark.slow
def test_smolagents_task_images_and_screenshots_reach_the_rows_and_an_edit_supersedes(provider):
    Path("agent.py").write_text(BROWSER_AGENT)
    Path("cat.png").write_bytes(CAT)
    Path("other.jpg").write_bytes(make_image(2, "JPEG"))
    Path("broken.png").write_bytes(CAT[:100])
    names = ["cat.png", "other.jpg", "broken.png", "absent.png"]
    Path("tasks.csv").write_text("\n".join(["prompt,expected,images", *(f"Count them.,3,{name}" for name in names)]))
    # The three steps are the same word for word, and differ in their screenshots alone.
    provider.script = lambda request: code("scroll()\npass" if step_of(request) < 3 else "final_answer(3)")
    settings = {"agent": "agent.py", "concurrency": 1}
    run_agents(provider, **settings)
    last_prompts = [list_wire_pixels(request) for request, _ in provider.paid if step_of(request) == 3]
    release_dataset(tasks="tasks.csv", formats=WITH_VISION)
    assert (len(provider.paid), sorted(read_vision_pixels())) == (8, sorted(last_prompts))
    assert [len(images) for images in last_prompts] == [4, 4]
    assert len(list(Path(".distill/distill/images").iterdir())) == 5
    assert b"iVBOR" not in RECORDS.read_bytes()
    reasons = build_curated_table(tasks="tasks.csv").filter(reject_reason="failed")["reason"]
    assert sorted(re.search(r"\w+_image", reason)[0] for reason in reasons) == ["damaged_image", "missing_image"]

    Path("cat.png").write_bytes(DOG)
    run_agents(provider, **settings)
    table = build_curated_table(tasks="tasks.csv", formats=WITH_VISION).filter(images="cat.png")
    assert (len(provider.paid), set(table["reject_reason"])) == (12, {"superseded", None})


@pytest.mark.parametrize("kept_screenshot_count", [1, 2, 9])
def test_failed_tool_call_between_screenshots_is_no_target(provider, kept_screenshot_count):
    @tool
    def click(button: str) -> str:
        """Clicks.

        Args:
            button: Its label.
        """
        return {"Next": "Clicked."}[button]

    def attach_screenshot(step, agent):
        step.observations_images = [PIL.Image.new("RGB", (8, 8), (step.step_number, 0, 0))]
        for earlier_step in [*agent.memory.steps[1:], step][:-kept_screenshot_count]:
            earlier_step.observations_images = None

    calls = [native_call("click", button=name) for name in ("Nope", "Next", "Gone", "Next")]
    provider.script = lambda request: [*calls, native_call("final_answer", answer="done")][len(provider.paid)]
    run = Recorder().start_run("task")
    model = run.wrap(OpenAIModel("teacher", provider.settings["api_base"], "key"))
    agent = ToolCallingAgent([click], model, step_callbacks=[attach_screenshot], verbosity_level=-1)
    agent.run("Click through.", images=[PIL.Image.new("RGB", (8, 8))])
    run.finish(passed=True)
    release_dataset(formats=WITH_VISION)
    (row,) = read_dataset_rows("vision")
    assert row["is_target"][2::2] == [False, True, False, True, True]
    sent = [pixels for request, _ in provider.paid for pixels in list_wire_pixels(request)]
    assert list_row_pixels(row) == list(dict.fromkeys(sent))


def build_chat_requests():
    first = [{"role": "user", "content": [{"type": "text", "text": "Look."}, make_image_part(CAT)]}]
    reply = yield {"messages": first}
    message = reply["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Taken."}
    yield {"messages": [*first, message, result, {"role": "user", "content": [make_image_part(DOG)]}]}


def build_responses_requests():
    content = [{"type": "input_text", "text": "Look."}, {"type": "input_image", "image_url": to_data_url(CAT)}]
    reply = yield {"input": (first := [{"role": "user", "content": content}])}
    output = [{"type": "input_image", "image_url": to_data_url(DOG)}]
    result = {"type": "function_call_output", "call_id": reply["output"][-1]["call_id"], "output": output}
    yield {"input": [*first, *reply["output"], result]}


def build_anthropic_requests():
    cat, dog = (
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": to_base64(data)}}
        for data in (CAT, DOG)
    )
    first = [{"role": "user", "content": [{"type": "text", "text": "Look."}, cat]}]
    reply = yield {"messages": first, "max_tokens": 99}
    result = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": [dog]}
    turns = [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [result]}]
    yield {"messages": first + turns, "max_tokens": 99}


@pytest.mark.parametrize(
    ("path", "build_requests"),
    [
        ("chat/completions", build_chat_requests),
        ("responses", build_responses_requests),
        ("messages", build_anthropic_requests),
    ],
)
def test_gateway_records_the_images_of_each_api(path, build_requests):
    with ApiProvider() as provider, run_gateway(provider.settings) as url, requests.Session() as session:
        provider.script = lambda exchange: Reply("A dog.") if provider.paid else Reply(calls=[("screenshot", {})])
        session.headers["Authorization"] = f"Bearer {KEY}"
        bodies, reply = build_requests(), None
        for _ in range(2):
            reply = session.post(f"{url}/runs/a/v1/{path}", json=bodies.send(reply) | {"model": "teacher"}).json()
        session.post(f"{url}/runs/a/outcome", json={"passed": True}).raise_for_status()
    assert b"iVBOR" not in RECORDS.read_bytes()
    assert [file.stat().st_mode & 0o077 for file in Path(".distill/distill/images").iterdir()] == [0, 0]
    shutil.move(".distill", "colleague")  # another project's state directory is a source like any other
    release_dataset(sources=[{"path": "colleague"}], formats=WITH_VISION)
    (row,) = read_dataset_rows("vision")
    assert list_row_pixels(row) == list_wire_pixels(provider.paid[-1].request) == list(map(decode_pixels, [CAT, DOG]))
    assert row["is_target"] == [False, True, False, True]


COMMAND_SCRIPT = """
import base64, json, os, sys, urllib.request
messages = []
for argument in sys.argv[1:]:
    url = "data:image/png;base64," + base64.b64encode(open(argument.partition("=")[2], "rb").read()).decode()
    messages.append({"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]})
    body = json.dumps({"model": "teacher", "messages": messages}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    messages.append(json.load(urllib.request.urlopen(request))["choices"][0]["message"])
print(messages[-1]["content"])
"""


@pytest.mark.slow
def test_agent_command_gets_one_argument_for_each_image(provider):
    images = {f"page {number}.png": make_image(number) for number in range(4)}
    for name, data in images.items():
        Path(name).write_bytes(data)
    write_lines("tasks.jsonl", [{"prompt": "Read them.", "expected": "Next.", "Images": list(images)}])
    provider.script = lambda request: "Next."  # each step is the same but for its image
    run_agents(provider, tasks="tasks.jsonl", agent_command=[sys.executable, "-c", COMMAND_SCRIPT, "--image={image}"])
    release_dataset(formats=WITH_VISION)
    assert read_vision_pixels() == [list(map(decode_pixels, images.values()))]


def test_replay_distinguishes_images_unless_the_record_lists_none():
    def request_reply(earlier, data):
        session = GatewaySession(CallLog(StateDirectory(Path(".distill")), "task", "run", earlier))
        request = ModelRequest("agent", {"messages": [{"role": "user", "content": [make_image_part(data)]}]})
        return session.complete(request, lambda _: ModelResponse(content=f"Reply {len(earlier)}.")).content, session

    (record,) = request_reply([], CAT)[1].records
    assert [request_reply([record], data)[0] for data in (CAT, DOG)] == ["Reply 0.", "Reply 1."]
    record.messages[0] = RecordedMessage("user", "<|media|>", remove_recorded_image_ids(record.messages[0].extra))
    assert request_reply([record], DOG)[0] == "Reply 0."


def test_token_estimate_does_not_count_base64_as_text():
    assert estimate_tokens({"messages": [{"role": "user", "content": [make_image_part(bytes(200_000))]}]}) < 2000
