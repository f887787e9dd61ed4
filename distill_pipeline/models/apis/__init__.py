"""The wire format of each API that the gateway serves: its path, its stream events and its error bodies."""

from distill_pipeline.core.records import SMOLAGENTS_API
from distill_pipeline.models.apis.anthropic import AnthropicApi
from distill_pipeline.models.apis.base import ModelApi
from distill_pipeline.models.apis.chat import ChatApi
from distill_pipeline.models.apis.responses import ResponsesApi

CHAT, RESPONSES, ANTHROPIC = ChatApi(), ResponsesApi(), AnthropicApi()
# By the `api` of a request or a record.
APIS: dict[str, ModelApi] = {api.name: api for api in (CHAT, RESPONSES, ANTHROPIC)} | {SMOLAGENTS_API: CHAT}
