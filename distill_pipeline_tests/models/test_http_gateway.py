"""Real SDKs and raw HTTP clients against the standalone gateway."""

import asyncio
import http.client
import json
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from distill_pipeline.core.settings import load_settings
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.models.gateway import Gateway
from distill_pipeline.models.server import http_server
from distill_pipeline.models.server.standalone import StandaloneClient
from distill_pipeline_tests.support.api_provider import PATHS, ApiProvider, Reply
from distill_pipeline_tests.support.pipeline import (
    BIN,
    OUTCOMES,
    RECORDS,
    build_environment,
    load_hf_dataset,
    read_lines,
)
from distill_pipeline_tests.support.sdk_clients import CLIENTS, add_with_tool

KEY, TEACHER_KEY = "gateway-key", "teacher-key-0123456789"
ALL_APIS = pytest.mark.parametrize("api", list(PATHS.values()))


@contextmanager
def run_gateway(settings):
    settings, runner = load_settings(settings), asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    store, gateway = StateDirectory(settings.state_dir), Gateway(settings, 64)
    store.records.parent.mkdir(parents=True, exist_ok=True)
    store.records.touch()
    server = http_server.GatewayServer(gateway.remove_keys)
    server.clients[KEY] = StandaloneClient(gateway, settings)
    loop.run_until_complete(server.start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield server.url
    finally:
        for close in (server.close, gateway.close):
            asyncio.run_coroutine_threadsafe(close(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        runner.close()


@pytest.fixture
def provider():
    with ApiProvider() as server:
        yield server


@pytest.fixture
def start(provider):
    defaults = provider.settings | {"api_key": TEACHER_KEY, "price_input": 1, "price_output": 2}
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(run_gateway(defaults | settings))


def build_body(api, **fields):
    prompt = {"input": "Hi"} if api == "responses" else {"messages": [{"role": "user", "content": "Hi"}]}
    return {"model": "any"} | prompt | fields


def send(url, path, body, key=KEY, **headers):
    """Return the connection, whose response has not been read."""
    path = next((known for known, api in PATHS.items() if api == path), path)
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=10)
    data = body if isinstance(body, bytes) else json.dumps(body)
    connection.request("POST", path, data, {"Authorization": f"Bearer {key}"} | headers)
    return connection


def post(*arguments, **options):
    response = send(*arguments, **options).getresponse()
    return response.status, response.read().decode()


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def pause_stream(provider):
    """Hold each stream before its last four events, until the returned event is set."""
    release = threading.Event()

    def edit_stream(events):
        yield from events[:-4]
        release.wait(10)
        yield from events[-4:]

    provider.edit_stream = edit_stream
    return release


def check_tool_conversation(records):
    first, second = records
    assert [(turn["role"], turn["content"]) for turn in second["messages"]] == [
        ("system", "Use the tool."),
        ("user", "Add 1 and 2."),
        ("assistant", "Let me add."),
        ("tool", "3"),
        ("assistant", "It is 3."),
    ]
    assert (first["reasoning"], first["messages"][:2]) == ("I need the tool.", second["messages"][:2])
    (call,) = json.loads(first["tool_calls"])
    assert call["function"] == {"name": "add", "arguments": '{"left": 1, "right": 2}'}
    assert json.loads(second["messages"][2]["extra"])["tool_calls"] == [call]
    assert json.loads(second["messages"][3]["extra"])["tool_call_id"] == call["id"]
    assert json.loads(first["tools"])[0]["function"]["parameters"]["required"] == ["left", "right"]
    assert [record["cost_usd"] for record in records] == pytest.approx([120e-6] * 2)


@ALL_APIS
@pytest.mark.parametrize("stream", [False, True])
def test_sdk_tool_loop_is_recorded(provider, start, api, stream):
    provider.script = add_with_tool
    assert CLIENTS[api](start(), KEY, stream) == "It is 3."
    check_tool_conversation(read_lines(RECORDS))
    assert [(exchange.api, exchange.request["stream"]) for exchange in provider.paid] == [(api, stream)] * 2
    assert api == "chat" or "signature-0" in json.dumps(provider.paid[1].request)


@pytest.mark.slow
@ALL_APIS
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model_id", ["teacher", "litellm/hosted_vllm/teacher"])
def test_chat_only_teacher_gets_translated_calls(provider, start, api, stream, model_id):
    provider.script, provider.apis = add_with_tool, ["chat"]
    assert CLIENTS[api](start(model_id=model_id), KEY, stream) == "It is 3."
    check_tool_conversation(read_lines(RECORDS))


@pytest.mark.slow
def test_client_cannot_set_litellm_options(provider, start):
    with ApiProvider() as other:
        body = build_body("chat", base_url=other.url + "/v1", api_base=other.url + "/v1", mock_response="Forged")
        assert "Hello there." in post(start(model_id="litellm/openai/teacher"), "chat", body)[1]
    assert (len(provider.paid), other.paid) == (1, [])


@pytest.mark.parametrize(
    ("api", "model_id", "limit"),
    [
        ("chat", "teacher", "max_tokens"),
        ("responses", "teacher", "max_output_tokens"),
        ("responses", "litellm/openai/responses/teacher", "max_output_tokens"),
        ("anthropic", "litellm/anthropic/teacher", "max_tokens"),
    ],
)
def test_body_passes_through(provider, start, api, model_id, limit):
    provider.script = lambda exchange: Reply("Hi", fields={"novel": [1]})
    body = build_body(api, novel={"a": None}, tool_choice=None, temperature=0.2)
    url = start(model_id=model_id, max_tokens=9, temperature=1, request={"top_p": 0.5})
    status, text = post(url, api, body, **{"anthropic-beta": "new", "cookie": "private"})
    (exchange,) = provider.paid
    assert exchange.request == body | {"model": "teacher", limit: 9, "top_p": 0.5}
    assert (status, json.loads(text)["novel"], exchange.headers["anthropic-beta"]) == (200, [1], "new")
    assert TEACHER_KEY in exchange.headers["x-api-key" if api == "anthropic" else "authorization"]
    assert not re.search(f"{KEY}|private", str(exchange.headers))


@ALL_APIS
def test_stream_is_relayed_live_and_recorded_before_its_end(provider, start, api):
    release = pause_stream(provider)
    response = send(start(), api, build_body(api, stream=True)).getresponse()
    assert any(b"Hello" in line for line in response)
    assert read_lines(RECORDS) == []
    release.set()
    assert any(re.search(rb'"stop"|end_turn|response.completed', line) for line in response)
    assert read_lines(RECORDS)[0]["messages"][-1]["content"] == "Hello there."
    assert b'"choices": []' not in response.read()  # the client did not ask for a usage chunk


@ALL_APIS
@pytest.mark.parametrize("retry_time", ["in flight", "after the reply"])
def test_disconnected_call_is_recorded_and_serves_its_retry(provider, start, api, retry_time):
    url, release, body = start(), pause_stream(provider), build_body(api, stream=True)
    connection = send(url, api, body)
    connection.getresponse().close()
    connection.close()
    post(url, "/nothing", {})  # by its end, the server has seen the disconnection
    if retry_time == "after the reply":
        release.set()
        wait_until(lambda: read_lines(RECORDS))
    response = send(url, api, body).getresponse()
    release.set()
    assert re.search(rb"Hello.* ther.*e\.", response.read(), re.DOTALL)
    (record,) = read_lines(RECORDS)
    assert (len(provider.paid), record["cost_usd"]) == (1, pytest.approx(120e-6))


@pytest.mark.parametrize(("headers", "paid_count"), [({}, 2), ({"x-stainless-retry-count": "1"}, 1)])
def test_equal_concurrent_requests_are_samples_unless_marked_as_retry(provider, start, headers, paid_count):
    url, release, body = start(), pause_stream(provider), build_body("chat", stream=True)
    responses = [send(url, "chat", body, **extra).getresponse() for extra in ({}, headers)]
    release.set()
    assert all(response.read().endswith(b"[DONE]\n\n") for response in responses)
    assert len(provider.paid) == len(read_lines(RECORDS)) == paid_count


@ALL_APIS
def test_broken_stream_is_recorded_as_interrupted(provider, start, api):
    provider.edit_stream = lambda events: events[:-4]
    text = post(start(), api, build_body(api, stream=True))[1]
    assert "before its last event" in json.loads(text.rpartition("data: ")[2])["error"]["message"]
    (record,) = read_lines(RECORDS)
    assert (record["finish_reason"], record["cost_usd"] > 0, len(provider.paid)) == ("interrupted", True, 1)


@ALL_APIS
def test_error_before_the_first_event_is_retried(provider, start, api):
    failures = [[{"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}]]
    provider.edit_stream = lambda events: failures.pop() if failures else events
    assert "Busy" not in post(start(), api, build_body(api, stream=True))[1]
    assert len(read_lines(RECORDS)) == 1


def test_silent_stream_gets_comments(provider, start, monkeypatch):
    monkeypatch.setattr(http_server, "KEEP_ALIVE_SECONDS", 0.01)
    release = threading.Event()
    provider.script = lambda exchange: release.wait(10) and Reply("Late")
    response = send(start(), "chat", build_body("chat", stream=True)).getresponse()
    assert response.readline() == b": keep-alive\n"
    release.set()
    assert b"Late" in response.read()


@ALL_APIS
def test_errors_have_the_shape_of_the_api(provider, start, api):
    details = {"message": f"Too long for {TEACHER_KEY}", "code": "context_length_exceeded"}
    provider.script = lambda exchange: (400, {"error": details}, {})
    url, body = start(), build_body(api)
    results = [
        post(url, api, body),
        post(url, api, body, key="wrong"),
        post(url, api, b"{"),
        post(url, api, b'{"a":' + b"[" * 200_000),
        post(url, api, body | {"messages": [7], "input": [7]}),
        post(url, api, b"", **{"Content-Length": str(http_server.MAX_BODY_BYTES + 1)}),
        post(start(budget_usd=0), api, body),
    ]
    assert [status for status, _ in results] == [400, 401, 400, 400, 400, 413, 402]
    errors = [json.loads(text) for _, text in results]
    assert all(error["error"]["type"] and ("type" in error) == (api == "anthropic") for error in errors)
    assert errors[0]["error"]["message"] == "Too long for [API_KEY]"
    assert api == "anthropic" or errors[0]["error"]["code"] == "context_length_exceeded"


def test_redirect_is_not_followed(provider, start):
    with ApiProvider() as other:
        provider.script = lambda exchange: (307, {}, {"Location": f"{other.url}/v1/messages"})
        assert (post(start(), "anthropic", build_body("anthropic"))[0], other.paid) == (502, [])


def test_unrecordable_call_is_an_error(provider, start):
    url = start()
    RECORDS.unlink()
    RECORDS.mkdir()
    status, text = post(url, "chat", build_body("chat"))
    assert (status, "could not be recorded" in text) == (500, True)


def test_previous_response_id_is_expanded_in_the_record(provider, start):
    url = start()
    for previous in (None, "resp_0", "resp_1", "unknown"):
        post(url, "responses", build_body("responses", previous_response_id=previous))
    prompts = [[turn["content"] for turn in record["messages"]] for record in read_lines(RECORDS)]
    assert prompts[2:] == [["Hi", "Hello there."] * 3, ["", "Hi", "Hello there."]]
    assert "context_gap" in read_lines(RECORDS)[3]["messages"][0]["extra"]
    assert provider.paid[2].request["input"] == "Hi"


def test_side_endpoints_make_no_paid_call(provider, start):
    import anthropic
    import openai

    url = start(stronger_teachers=["large"])
    claude = anthropic.Anthropic(base_url=url, api_key=KEY)
    for client in (claude, openai.OpenAI(base_url=f"{url}/v1", api_key=KEY)):
        assert [model.id for model in client.models.list()] == ["teacher", "large"]
    assert claude.messages.count_tokens(**build_body("anthropic")).input_tokens > 0
    assert (post(url, "/v1/embeddings", {})[0], provider.paid) == (404, [])
    post(url, "chat", build_body("chat", model="large"))
    assert provider.paid[0].request["model"] == read_lines(RECORDS)[0]["model_id"] == "large"


def test_run_continues_after_restart_and_takes_an_outcome(provider, start):
    for _ in range(2):
        url = start()
        with ThreadPoolExecutor() as pool:
            paths = ["/runs/r-1/v1/chat/completions", "/runs/r-1/v1/messages", "/v1/chat/completions"]
            list(pool.map(lambda path, url=url: post(url, path, build_body("chat")), paths))
    statuses = [
        post(url, f"/runs/{run_id}/outcome", body)[0]
        for run_id, body in [("r-1", {"passed": "yes"}), ("r-2", {"passed": True}), ("r-1", {"passed": True})]
    ]
    (outcome,) = read_lines(OUTCOMES)
    assert (statuses, outcome["run_status"], outcome["call_indexes"]) == ([400, 404, 200], "MAPPED", [0, 1, 2, 3])
    assert [record["call_index"] for record in read_lines(RECORDS) if record["run_id"]] == [0, 1, 2, 3]


@pytest.mark.slow
def test_command_records_the_call_in_flight_before_it_exits(provider):
    command = [BIN / "distill-pipeline", "gateway", "--port", "0"]
    provider.script, release = add_with_tool, pause_stream(provider)
    with subprocess.Popen(command, env=build_environment(**provider.settings), stdout=subprocess.PIPE) as process:
        try:
            url, key = re.search(r"=(\S+)/v1 \w+=(\S+)", process.stdout.readline().decode()).groups()
            assert CLIENTS["anthropic"](url, key, False) == "It is 3."
            response = send(url, "chat", build_body("chat", stream=True), key).getresponse()
        finally:
            process.send_signal(signal.SIGTERM)
        time.sleep(0.2)
        release.set()
        assert response.read().endswith(b"[DONE]\n\n")
    assert (process.returncode, Path(RECORDS).stat().st_mode & 0o077) == (0, 0)
    loaded = load_hf_dataset("json", data_files=str(RECORDS))["train"]
    assert loaded["messages"][:] == [record["messages"] for record in read_lines(RECORDS)]
    assert len(loaded) == 3
