"""An agent file and a script that make every kind of call: planning, a managed agent and the forced answer."""

from smolagents import CodeAgent, LogLevel, ToolCallingAgent

from distill_pipeline_tests.support.provider import code, native_call, step_of, text

TASKS = "id,prompt,expected,kind,stream\nt,Find the number.,42,{kind},{stream}"


def build_agent(model, task):
    kind = CodeAgent if task["kind"] == "code" else ToolCallingAgent
    shared = {"tools": [], "model": model, "stream_outputs": task["stream"] == "True", "verbosity_level": LogLevel.OFF}
    helper = kind(name="helper", description="Knows numbers.", **shared)
    return kind(managed_agents=[helper], planning_interval=2, max_steps=3, **shared)


def script(request):
    if "<end_plan>" in text(request["messages"][-1]):
        return "1. Ask the helper.\n<end_plan>"
    if not request.get("stop"):
        return "42"
    is_helper = "You're a helpful agent named" in text(request["messages"][1])
    if "tools" in request:
        if is_helper:
            return native_call("final_answer", answer="forty-two")
        return native_call("helper", task="Which?") if step_of(request) != 2 else native_call("no_such_tool", x=0.7)
    if is_helper:
        return code("final_answer('forty-two')")
    return code("print(helper(task='Which?'))" if step_of(request) != 2 else "1 / 0")
