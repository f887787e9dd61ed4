"""A tool loop on the standard library, which starts quickly: a function for agent files, and a program."""

import json
import os
import sys
from urllib.request import Request, urlopen

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def ask(base_url, api_key, messages, **fields):
    body = json.dumps({"model": "any", "messages": messages} | fields).encode()
    with urlopen(Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})) as response:
        return json.load(response)["choices"][0]["message"]


def solve(base_url, api_key, question, history=(), system="Use the tool.", add=lambda left, right: left + right):
    messages = [*(history or [{"role": "system", "content": system}]), {"role": "user", "content": question}]
    while True:
        messages.append(reply := ask(base_url, api_key, messages, tools=TOOLS))
        if not reply.get("tool_calls"):
            return reply["content"]
        for call in reply["tool_calls"]:
            result = add(**json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})


if __name__ == "__main__":
    print(solve(os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], sys.argv[1]))
