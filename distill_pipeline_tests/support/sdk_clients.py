"""One tool loop in each vendor's SDK, and the teacher script that it expects."""

import json

from distill_pipeline_tests.support.api_provider import Reply

SYSTEM, QUESTION = "Use the tool.", "Add 1 and 2."
SCHEMA = {
    "type": "object",
    "properties": {"left": {"type": "integer"}, "right": {"type": "integer"}},
    "required": ["left", "right"],
}


def add_with_tool(exchange):
    if exchange.results:
        return Reply(f"It is {exchange.results[-1]}.")
    return Reply("Let me add.", "I need the tool.", [("add", {"left": 1, "right": 2})])


def run_chat(url, key, stream):
    from openai import OpenAI
    from openai.lib.streaming.chat import ChatCompletionStreamState

    client = OpenAI(base_url=f"{url}/v1", api_key=key)
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]
    while True:
        completion = client.chat.completions.create(model="any", messages=messages, tools=tools, stream=stream)
        if stream:
            state = ChatCompletionStreamState()
            for chunk in completion:
                state.handle_chunk(chunk)
            completion = state.get_final_completion()
        messages.append((reply := completion.choices[0].message).model_dump(exclude_none=True))
        if not reply.tool_calls:
            return reply.content
        for call in reply.tool_calls:
            total = sum(json.loads(call.function.arguments).values())
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(total)})


def run_responses(url, key, stream):
    from openai import OpenAI

    client = OpenAI(base_url=f"{url}/v1", api_key=key)
    items = [{"role": "user", "content": QUESTION}]
    options = {"model": "any", "instructions": SYSTEM, "input": items}
    options["tools"] = [{"type": "function", "name": "add", "parameters": SCHEMA}]
    while True:
        if stream:
            with client.responses.stream(**options) as events:
                response = events.get_final_response()
        else:
            response = client.responses.create(**options, stream=False)
        items += [item.model_dump(exclude_none=True, warnings=False) for item in response.output]
        if not (calls := [item for item in response.output if item.type == "function_call"]):
            return response.output_text
        for call in calls:
            total = sum(json.loads(call.arguments).values())
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": str(total)})


def run_anthropic(url, key, stream, question=QUESTION, add=lambda left, right: left + right):
    from anthropic import Anthropic

    client = Anthropic(base_url=url, api_key=key)
    messages = [{"role": "user", "content": question}]
    options = {"model": "any", "max_tokens": 2048, "system": SYSTEM, "messages": messages}
    options |= {"tools": [{"name": "add", "input_schema": SCHEMA}], "thinking": {"type": "adaptive"}}
    while True:
        if stream:
            with client.messages.stream(**options) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**options, stream=False)
        messages.append({"role": "assistant", "content": reply.content})
        if not (calls := [block for block in reply.content if block.type == "tool_use"]):
            return reply.content[-1].text
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": str(add(**call.input))} for call in calls]
        messages.append({"role": "user", "content": results})


CLIENTS = {"chat": run_chat, "responses": run_responses, "anthropic": run_anthropic}
