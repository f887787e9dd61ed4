import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distill_pipeline.core.settings import load_settings
from distill_pipeline.rollout.batch import run_batch
from distill_pipeline.rollout.retrieval.similarity import SimilarityIndex, extract_terms
from distill_pipeline_tests.support.agent_files import write_agent
from distill_pipeline_tests.support.api_provider import ApiProvider, Reply
from distill_pipeline_tests.support.pipeline import (
    OUTCOMES,
    RECORDS,
    REPO,
    build_curated_table,
    get_reject_reasons,
    read_dataset_rows,
    read_lines,
    release_dataset,
    run_agents,
    write_lines,
    write_tasks,
)
from distill_pipeline_tests.support.provider import code, native_call, text
from distill_pipeline_tests.support.reviews import review_rows

SETTINGS = {"retrieved_example_count": 2, "concurrency": 1, "validation_share": 0}


def split_prompt(request):
    """Return the example turns of a smolagents request, and the turns from its own task on."""
    messages = request["messages"]
    start = max(index for index, message in enumerate(messages) if text(message).startswith("New task:\nAdd"))
    return messages[1:start], messages[start:]


def add_numbers(request):
    own_turns = split_prompt(request)[1]
    left, right = re.search(r"Add (\d+) and (\d+)", text(own_turns[0])).groups()
    return code("final_answer(total)" if len(own_turns) > 1 else f"total = {left} + {right}\nprint(total)")


def list_shown_tasks(provider):
    """Return, for each paid call, the numbers of its example tasks and then that of its own."""
    return [list(map(int, re.findall(r"Add (\d+)", str(request["messages"][1:])))) for request, _ in provider.paid]


def test_pool_grows_during_first_run_and_rows_equal_those_without_examples(provider):
    write_tasks(4, wrong=[1])
    provider.script = add_numbers
    run_agents(provider, **SETTINGS)
    assert list_shown_tasks(provider) == [shown for shown in ([0], [0, 1], [0, 2], [2, 0, 3]) for _ in range(2)]
    assert [(turn["role"], text(turn)) for turn in split_prompt(provider.paid[2][0])[0]] == [
        ("user", "New task:\nAdd 0 and 1."),
        ("assistant", code("total = 0 + 1\nprint(total)")),
        ("user", text(provider.paid[1][0]["messages"][-1])),
        ("assistant", code("final_answer(total)")),
    ]
    assert len({text(request["messages"][0]) for request, _ in provider.paid}) == 1

    call_count = len(provider.paid)
    for count in (0, 3):
        run_agents(provider, **SETTINGS | {"retrieved_example_count": count})
    assert len(provider.paid) == call_count

    run_agents(provider, state_dir="plain", concurrency=1)
    for state_dir in (".distill", "plain"):
        assert not release_dataset(state_dir=state_dir, validation_share=0).problems
    for config in ("sft", "steps", "kto"):
        rows, expected_rows = (
            [row | {"source_path": ""} for row in read_dataset_rows(config, state_dir)]
            for state_dir in (".distill", "plain")
        )
        assert rows == expected_rows != []


def test_later_sample_waits_for_other_tasks_and_retrieves_again(provider):
    write_tasks(2, wrong=[0])
    provider.script = add_numbers
    settings, messages = {"tasks": "tasks.csv", "samples": 2, "enough_passes": 1}, []
    run_batch(load_settings(provider.settings | SETTINGS | settings), messages.append)
    assert "Retrieved 1 example for 3 attempts." in messages
    assert list_shown_tasks(provider)[::2] == [[0], [1], [1, 0]]


@pytest.mark.slow
def test_resumed_and_replaced_attempts_keep_their_examples_and_pay_once(provider):
    write_tasks(3)
    write_agent(grader="return True")
    settings = SETTINGS | {"agent": "agent.py"}

    def fail_second_step_of_task_1(request):
        own_turns = split_prompt(request)[1]
        is_failing = len(own_turns) > 1 and "Add 1" in text(own_turns[0])
        return (400, {"error": {"message": "Not now."}}, {}) if is_failing else add_numbers(request)

    provider.script = fail_second_step_of_task_1
    run_agents(provider, **settings)
    assert list_shown_tasks(provider) == [[0], [0], [0, 1], [0, 2], [0, 2]]

    # As after a kill, task 1 has a recorded call and no outcome. Task 2 has joined the pool since that call.
    write_lines(OUTCOMES, [line for line in read_lines(OUTCOMES) if line["task_id"] != "t1"])
    provider.paid.clear()
    provider.script = add_numbers
    run_agents(provider, **settings)
    assert list_shown_tasks(provider) == [[0, 1]]

    provider.paid.clear()
    write_agent(setup="unused = 1", grader="return True")
    assert run_agents(provider, **settings | {"retrieved_example_count": 0}).batch.revalidated_count == 3
    assert provider.paid == []

    # This edit changes the second prompt alone, so each new attempt reuses its first call.
    Path("agent.py").write_text(
        Path("agent.py").read_text().replace("model=model,", "model=model, max_print_outputs_length=0,")
    )
    run_agents(provider, **settings)
    assert list_shown_tasks(provider) == [[0], [0, 1], [0, 2]]
    assert set(get_reject_reasons(**settings)) == {None}


@pytest.mark.slow
def test_ineligible_runs_are_never_shown(provider):
    Path("tasks.csv").write_text(
        "id,prompt,expected\n"
        + "".join(f"t{number},Add {number} and 1.,{number + 1}\n" for number in range(12))
        + "same_text,ADD 99  and 1.,100\n"
    )
    provider.script = lambda request: code(f"final_answer({re.findall(r'\d+', text(request['messages'][-1]))[0]} + 1)")
    run_agents(provider, concurrency=1)
    settings = SETTINGS | {"retrieved_example_count": 20, "validation_share": 0.3}

    def list_examples(**changes):
        provider.paid.clear()
        run_agents(provider, task_ids=["new"], rerun=True, **settings | changes)
        assert "ADD" not in str(provider.paid)
        return {f"t{number}" for number in list_shown_tasks(provider)[-1][:-1]}

    with Path("tasks.csv").open("a") as file:
        file.write("new,Add 99 and 1.,100\n")
    predicted = list_examples()
    table = build_curated_table(**settings)
    training_ids = set(table.filter(split="train")["task_id"]) - {"new", "same_text"}
    assert predicted == training_ids
    assert 6 <= len(training_ids) < 12

    rejected, withdrawn, tested, edited, regraded, *others = sorted(training_ids)
    review_rows("rejected", table["task_id"].to_list().index(rejected))
    Path("test.csv").write_text(f"id,prompt,expected\nother_id,add {tested[1:]} and 1.,0\n")
    tasks = re.sub(rf"\n{edited},Add", f"\n{edited},Now add", Path("tasks.csv").read_text())
    Path("tasks.csv").write_text(re.sub(rf"(\n{regraded},.*,)\d+", r"\g<1>0", tasks))
    # The stored splits hold although the share has changed.
    assert list_examples(withdraw=[withdrawn], test_tasks="test.csv", validation_share=0) == set(others)
    assert list_examples(is_student=True) == set()


def test_example_omits_failed_steps_secrets_and_long_output(provider):
    write_tasks(2)
    secret = "Zq8vLk2Rw9xTb4"
    steps = ["print(undefined_name)", "print(act(0))", "print('x' * 5000)", "final_answer(1)"]
    write_agent(tool=f"return 'password: {secret}\\nRepeated: {secret}'", grader="return True")

    def follow_steps(request):
        own_turns = split_prompt(request)[1]
        return code(steps[len(own_turns) // 2] if "Add 0" in text(own_turns[0]) else steps[-1])

    provider.script = follow_steps
    run_agents(provider, agent="agent.py", **SETTINGS)
    turns = list(map(text, split_prompt(provider.paid[-1][0])[0]))
    assert turns[0] == "New task:\nAdd 0 and 1."
    assert turns[1::2] == list(map(code, steps[1:]))
    assert "Repeated: [" in turns[2] and secret not in str(turns)
    assert len(turns[4]) < 700


def test_support_example_shows_marks_and_omits_examples(provider):
    shutil.copytree(REPO / "examples" / "support", ".", dirs_exist_ok=True)

    def serve_customer(request):
        messages = request["messages"]
        if request["model"] == "customer":
            order_id = re.search(r"number is (\d+)", text(messages[0]))[1]
            return f"It is order {order_id}." if len(messages) == 4 else "Thanks. ###STOP###"
        own_turns = re.split(r"That is all\.\"\}\}\n</tool_call>", "\n".join(map(text, messages[1:])))[-1]
        if not (order := re.search(r"It is order (\d+)", own_turns)):
            return native_call("final_answer", answer="Which order?")
        if "_order" in own_turns:
            return native_call("final_answer", answer="That is all.")
        return native_call("refund_order" if "refund" in own_turns else "cancel_order", order_id=int(order[1]))

    provider.script = serve_customer
    settings = SETTINGS | {"user_model": "customer", "samples": 1, "retrieved_example_count": 1}
    run_agents(provider, **settings)

    records = read_lines(RECORDS)
    for record, (request, _) in zip(records, provider.paid, strict=True):
        assert [{"role": turn["role"], "content": turn["content"]} for turn in record["messages"][:-1]] == request[
            "messages"
        ]
    examples = {
        (record["task_id"], tuple(turn["content"] for turn in record["messages"] if "is_example" in turn["extra"]))
        for record in records
        if record["purpose"] == "agent"
    }
    assert len(examples) == 4  # all calls of an attempt have the same
    assert dict(examples)["refund"] == ()
    assert dict(examples)["late-refund"] == (
        "New task:\nMy kettle leaks. I want a refund.",
        '<tool_call>\n{"name": "final_answer", "arguments": {"answer": "Which order?"}}\n</tool_call>',
        "Observation:\nWhich order?\nNew task:\nIt is order 101.",
        '<tool_call>\n{"name": "refund_order", "arguments": {"order_id": 101}}\n</tool_call>',
        "Observation:\nOrder 101 is refunded.",
        '<tool_call>\n{"name": "final_answer", "arguments": {"answer": "That is all."}}\n</tool_call>',
    )
    assert "knife block" in dict(examples)["late-cancel"][0]
    assert "is_example" not in str([record for record in records if record["purpose"] == "user"])

    assert not release_dataset(validation_share=0).problems
    for config in ("sft", "steps", "tools", "kto"):
        rows = read_dataset_rows(config)
        assert len({row["task_id"] for row in rows}) == 4
        for row in rows:
            assert len(set(re.findall("kettle|frying pan|knife block|salad bowl", str(row)))) == 1


MANAGER_AGENT = """
from smolagents import CodeAgent

def build_agent(model, task):
    helper = CodeAgent([], model, name="helper", description="Helps.")
    return CodeAgent([], model, managed_agents=[helper], planning_interval=9, max_steps=2)

def grade(task, answer):
    return True
"""


@pytest.mark.slow
def test_plans_managed_agents_and_forced_answers_neither_get_nor_give_examples(provider):
    write_tasks(3)
    Path("agent.py").write_text(MANAGER_AGENT)
    plan, delegation, helper_answer = "My plan.", code("print(helper(task='Count.'))"), code("final_answer('Counted.')")
    solved = [plan, delegation, helper_answer, code("final_answer(1)")]
    forced = [plan, code("print(1)"), code("print(2)"), "It is 1."]
    replies = iter(solved + forced + solved)
    provider.script = lambda request: next(replies)
    assert run_agents(provider, agent="agent.py", **SETTINGS).batch.statuses == {"MAPPED": 3}
    examples = [[turn["content"] for turn in line["messages"] if turn["extra"]] for line in read_lines(RECORDS)]
    assert [index for index, turns in enumerate(examples) if turns] == [5, 6, 9, 11]
    task, first_reply, _, last_reply = examples[11]
    assert (task, first_reply, last_reply) == ("New task:\nAdd 0 and 1.", delegation, solved[-1])


HTTP_AGENT = """
import json
from urllib.request import Request, urlopen

SYSTEM, SCHEMA = "Use the tool.", {"type": "object"}

def run_agent(task, context):
    def post(path, **body):
        data, headers = json.dumps(body).encode(), {"Authorization": f"Bearer {context.api_key}"}
        with urlopen(Request(context.base_url + path, data, headers)) as response:
            return json.load(response)

    history = [{"role": "user", "content": task.prompt}]
    post("/chat/completions", messages=[{"role": "system", "content": "Write a title."}, *history])
    if task["api"] == "chat":
        options = {"tools": [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]}
        history.insert(0, {"role": "system", "content": SYSTEM})
        history.append(reply := post("/chat/completions", messages=history, **options)["choices"][0]["message"])
        history += [{"role": "tool", "tool_call_id": call["id"], "content": "7"} for call in reply["tool_calls"]]
        post("/chat/completions", messages=history, **options)
    elif task["api"] == "anthropic":
        options = {"system": SYSTEM, "max_tokens": 99, "tools": [{"name": "add", "input_schema": SCHEMA}]}
        blocks = post("/messages", messages=history, **options)["content"]
        results = [{"type": "tool_result", "tool_use_id": call["id"], "content": "7"} for call in blocks[2:]]
        history += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
        post("/messages", messages=history, **options)
    else:
        options = {"instructions": SYSTEM, "tools": [{"type": "function", "name": "add", "parameters": SCHEMA}]}
        reply = post("/responses", input=task.prompt, **options)
        call_ids = [call["call_id"] for call in reply["output"][2:]]
        results = [{"type": "function_call_output", "call_id": call_id, "output": "7"} for call_id in call_ids]
        if task["api"] == "stateful":
            post("/responses", input=results, previous_response_id=reply["id"], **options)
        else:
            post("/responses", input=history + reply["output"] + results, **options)
    return len(context.messages)

def grade(task, answer):
    return answer == 6
"""


def test_http_agents_get_examples_in_the_form_of_their_api():
    apis = ["chat", "chat", "anthropic", "responses", "stateful"]
    rows = [f"t{number},Add {number} and 9.,{api}" for number, api in enumerate(apis)]
    Path("tasks.csv").write_text("\n".join(["id,prompt,api", *rows]))
    Path("agent.py").write_text(HTTP_AGENT)
    settings = SETTINGS | {"agent": "agent.py", "retrieved_example_count": 1}
    with ApiProvider() as provider:
        replies = [
            Reply("Sums"),
            Reply("I add.", "Hm.", [("add", {"left": 1}), ("add", {"left": 2})]),
            Reply("It is 7."),
        ]
        provider.script = lambda exchange: replies[len(provider.paid) % 3]
        assert run_agents(provider, **settings).batch.statuses == {"MAPPED": 5}
        Path("agent.py").write_text(HTTP_AGENT.replace("    history = [", "    unused = 1\n    history = ["))
        assert run_agents(provider, **settings).batch.revalidated_count == 5
    assert len(provider.paid) == 15
    prompts = [exchange.request.get("messages") or exchange.request["input"] for exchange in provider.paid]
    assert [len(prompt) for prompt in prompts[::3]] == [2] * 5  # the call for a title has no examples

    ids, task = ["ex0000000", "ex0000001"], {"role": "user", "content": "Add 0 and 9."}
    functions = [{"name": "add", "arguments": json.dumps({"left": left})} for left in (1, 2)]
    calls = [{"id": id, "type": "function", "function": function} for id, function in zip(ids, functions, strict=True)]
    chat_turns = [
        {"role": "system", "content": "Use the tool."},
        task,
        {"role": "assistant", "content": "I add.", "tool_calls": calls},
        *({"role": "tool", "content": "7", "tool_call_id": id} for id in ids),
        {"role": "assistant", "content": "It is 7."},
    ]
    assert prompts[4] == prompts[5][:7] == [*chat_turns, {"role": "user", "content": "Add 1 and 9."}]
    assert prompts[7] == prompts[8][:5]
    assert [(turn["role"], [block["type"] for block in turn["content"]]) for turn in prompts[7][:-1]] == [
        ("user", ["text"]),
        ("assistant", ["text", "tool_use", "tool_use"]),
        ("user", ["tool_result", "tool_result"]),
        ("assistant", ["text"]),
    ]
    items = [
        task,
        {"role": "assistant", "content": "I add."},
        *({"type": "function_call", "call_id": id, **function} for id, function in zip(ids, functions, strict=True)),
        *({"type": "function_call_output", "call_id": id, "output": "7"} for id in ids),
        {"role": "assistant", "content": "It is 7."},
    ]
    assert prompts[10][:-1] == prompts[11][:7] == prompts[13][:-1] == items
    assert len(prompts[14]) == 2  # the provider holds the examples under previous_response_id
    assert [str(record).count("is_example") for record in read_lines(RECORDS)] == [0, 0, 0, *[0, 5, 5] * 4]

    assert not release_dataset(validation_share=0).problems
    rows = read_dataset_rows("tools")
    assert len({row["task_id"] for row in rows}) == 5
    assert all(re.findall(r"Add (\d)", str(row)) == [row["task_id"][1:]] for row in rows)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("What is the CAPITAL of Utah?", "what is the capital of ohio"),
        ("上海的人口是多少", "北京的人口是多少"),
        ("какая река самая длинная", "Какая река самая короткая?"),
        ("भारत की राजधानी", "नेपाल की राजधानी क्या है"),
    ],
)
def test_most_similar_text_comes_first(query, expected):
    texts = [
        "which ohio rivers are long",
        "is the lake deep",
        "北京有几条河",
        "какой город",
        "नदी की लंबाई",
        "",
        expected,
    ]
    index = SimilarityIndex()
    for text_to_add in texts:
        index.add_text(text_to_add)
    assert texts[index.find_similar(query, 3)[0]] == expected
    assert index.find_similar("unrelated", 3) == index.find_similar("", 3) == []


@given(st.lists(st.text("ab 中.", max_size=8), max_size=12), st.text("ab 中.", max_size=8), st.integers(1, 5))
def test_results_are_the_top_enabled_texts_with_a_shared_term(texts, query, limit):
    index = SimilarityIndex()
    for number, text_to_add in enumerate(texts):
        index.set_enabled(index.add_text(text_to_add), number % 3 > 0)
    matches, terms = index.find_similar(query, 99), set(extract_terms(query))
    assert set(matches) == {n for n, each in enumerate(texts) if n % 3 and terms.intersection(extract_terms(each))}
    assert index.find_similar(query, limit) == matches[:limit]
