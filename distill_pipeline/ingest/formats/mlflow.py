"""MLflow's span attributes. Each value is JSON text, and a model's span holds the request and response bodies."""

from typing import Any

from distill_pipeline.core.messages.apis.json_fields import decode_embedded_json, get_first_nonempty
from distill_pipeline.core.messages.apis.tool_schemas import read_schemas
from distill_pipeline.ingest.formats.attributes import Attributes
from distill_pipeline.ingest.formats.logged_calls import add_options, add_request, add_response, add_usage
from distill_pipeline.ingest.parse_results import LoggedCall


def is_call(attributes: Attributes) -> bool:
    return decode_embedded_json(attributes.get("mlflow.spanType")) in ("CHAT_MODEL", "LLM")


def fill_call(call: LoggedCall, attributes: Attributes, _: object) -> None:
    def get_value(name: str) -> Any:
        return decode_embedded_json(attributes.get(name))

    call.metadata.model_id = str(get_value("mlflow.llm.model") or "")
    call.tools = read_schemas(get_value("mlflow.chat.tools"))
    add_options(call, get_value("invocation_params"))
    add_usage(call, get_value("mlflow.chat.tokenUsage"))
    add_request(call, get_value("mlflow.spanInputs"))
    add_response(call, get_value("mlflow.spanOutputs"))


def get_trace_fields(info: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a trace's `info`, and the value of each valid assessment under its name."""
    scores = {
        get_first_nonempty(assessment, "assessment_name", "name"): assessment["feedback"].get("value")
        for assessment in info.get("assessments") or []
        if assessment.get("feedback") and assessment.get("valid") is not False
    }
    return info | {"scores": scores} | scores
