"""Whatever a client does between its calls, each reply is a target once, after the prompt that produced it."""

import re

import pytest

from distill_pipeline_tests.models.test_http_gateway import KEY, post, run_gateway
from distill_pipeline_tests.support.api_provider import ApiProvider, Reply
from distill_pipeline_tests.support.http_agent import TOOLS, ask
from distill_pipeline_tests.support.pipeline import read_dataset_rows, release_dataset


def to_turn(role, content):
    return {"role": role, "content": content}


def get_first_sentence(turn):
    """It identifies the turn, also among the tags that the sft config adds."""
    return re.search(r"[A-Z].*?\.", turn["content"])[0]


class Client:
    def __init__(self, provider, base_url):
        self.provider, self.base_url = provider, base_url
        self.expected = {}  # by the text of each reply that must be a target, its prompt
        self.messages = [to_turn("system", "Use the tool."), to_turn("user", "Add up the numbers.")]

    def call(self, messages, is_target=True, **fields):
        reply = ask(self.base_url, KEY, messages, **fields)
        if is_target:
            self.expected[reply["content"]] = list(map(get_first_sentence, messages))
        return reply

    def step(self, result="Some more."):
        reply = self.call(self.messages, tools=TOOLS)
        self.messages += [reply, to_turn("tool", result) | {"tool_call_id": reply["tool_calls"][0]["id"]}]

    def finish(self):
        self.call(self.messages, tools=TOOLS, tool_choice="none")


def call_sub_agent(client):
    child = Client(client.provider, client.base_url)
    child.messages = [to_turn("system", "You help another agent."), to_turn("user", "Find the second number.")]
    child.step()
    child.finish()
    client.expected |= child.expected


def retry(client):
    client.call(client.messages, is_target=False, tools=TOOLS)


def ask_for_title(client):
    client.call([to_turn("system", f"Write a title for {len(client.messages)} turns."), client.messages[1]])


def probe_with_one_token(client):
    client.call([to_turn("user", "quota")], is_target=False, max_tokens=1)


def compact(client):
    messages = [*client.messages[:-1], client.messages[-1] | {"content": "Some more. Now summarize."}]
    summary = client.call(messages)["content"]
    client.messages = [client.messages[0], to_turn("user", f"So far: {summary}")]


def change_system_prompt(client):
    client.messages[0] = to_turn("system", f"Use the tool, after {len(client.messages)} turns.")


def break_stream(client):
    client.provider.edit_stream = lambda events: events[:-4]
    body = {"messages": client.messages, "tools": TOOLS, "stream": True}
    url, _, path = client.base_url.removeprefix("http://").partition("/")
    post(url, f"/{path}/chat/completions", body)


BEHAVIOURS = [call_sub_agent, retry, ask_for_title, probe_with_one_token, compact, change_system_prompt, break_stream]


@pytest.mark.parametrize("has_run_id", [True, False])
def test_each_reply_is_one_target_after_its_own_prompt(has_run_id):
    def script(exchange):
        text, request = f"This is reply {len(provider.paid)}.", exchange.request
        if request.get("max_tokens") == 1:
            choice = {"message": to_turn("assistant", "This"), "finish_reason": "length"}
            return Reply(fields={"choices": [choice]})
        has_call = "tools" in request and "tool_choice" not in request
        return Reply(text, calls=[("add", {"left": len(provider.paid)})] * has_call)

    expected = {}
    with ApiProvider() as provider, run_gateway(provider.settings | {"price_input": 1, "price_output": 1}) as url:
        provider.script = script
        for behaviour in BEHAVIOURS:
            run_path = f"/runs/{behaviour.__name__}" * has_run_id
            client = Client(provider, f"{url}{run_path}/v1")
            client.messages[1] = to_turn("user", f"Solve the case {behaviour.__name__}.")
            for _ in range(2):
                client.step()
                behaviour(client)
            client.finish()
            expected |= client.expected
            if has_run_id:
                assert post(url, f"{run_path}/outcome", {"passed": True})[0] == 200

    settings = {} if has_run_id else {"state_dir": "other", "sources": [{"path": ".distill", "all_good": True}]}
    release_dataset(**settings)
    targets = [
        (get_first_sentence(turn), list(map(get_first_sentence, row["messages"][:index])))
        for row in read_dataset_rows("sft", settings.get("state_dir", ".distill"))
        for index, turn in enumerate(row["messages"])
        if row["is_target"][index]
    ]
    assert sorted(targets) == sorted(expected.items())
