"""Write a conversation in the shape of `support.logs` as our own records."""

import json

import msgspec

from distill_pipeline.core.messages.apis.chat import read_message
from distill_pipeline.core.records import CallRecord, RecordedMessage, TokenUsage, to_recorded_message
from distill_pipeline_tests.support import logs


def build_records(run_id, messages, tools):
    """Return the lines of records.ndjson, and the line of outcomes.ndjson that passes them."""
    records = [
        CallRecord(
            run_id=run_id,
            task_id=run_id,
            pmc_id="",
            purpose="agent",
            call_index=index,
            model_id=logs.MODEL,
            api="chat",
            token_usage=TokenUsage(100, 10),
            finish_reason="stop",
            is_sample=False,
            stop="[]",
            tools=json.dumps(tools),
            tool_calls=json.dumps(reply.get("tool_calls", [])),
            reasoning=reply.get("reasoning_content", ""),
            messages=[
                *(to_recorded_message(read_message(message)) for message in prompt),
                RecordedMessage("assistant", reply["content"]),
            ],
        )
        for index, (_, _, prompt, reply) in enumerate(logs.iter_model_calls(run_id, messages))
    ]
    outcome = {"record_type": "outcome", "format_version": 3, "run_id": run_id, "task_id": run_id}
    return msgspec.to_builtins(records), outcome | {"run_status": "MAPPED", "call_indexes": list(range(len(records)))}
