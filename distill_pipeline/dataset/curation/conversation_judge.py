"""Have the judge grade conversations that came with no verdict. Each is paid for once."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from distill_pipeline.core.messages.rendering import Turn
from distill_pipeline.core.records import get_timestamp
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.storage import LogFunction, StateDirectory, append_line
from distill_pipeline.core.text import to_json
from distill_pipeline.errors import RunError
from distill_pipeline.models.budget import CostTotals, subtract_cost, take_cost
from distill_pipeline.models.exchange import ModelRequest, ModelResponse
from distill_pipeline.models.judge import build_conversation_prompt, compute_judge_version, parse_score

MAX_NOTE_CHARS = 500


class Judgement(msgspec.Struct):
    """A line of judgements.ndjson."""

    content_id: str  # of the conversation's text, so that one that has grown is judged again
    judge_version: str
    score: float | None  # None if the reply holds none
    note: str
    spend: CostTotals
    timestamp: str = msgspec.field(default_factory=get_timestamp)


def read_judgements(path: Path, version: str) -> dict[str, Judgement]:
    judgements = {}
    for line in path.read_bytes().split(b"\n") if path.exists() else []:
        with suppress(msgspec.DecodeError):  # the end of the file, or a line that a killed run left
            if (judgement := msgspec.json.decode(line, type=Judgement)).judge_version == version:
                judgements[judgement.content_id] = judgement
    return judgements


def judge_conversations(
    settings: Settings, pending: Iterator[tuple[str, list[Turn]]], log: LogFunction
) -> list[Judgement]:
    """Judge the (content id, turns) of `pending` until the budget is spent. Each judgement is stored at once."""
    return asyncio.run(_judge_all(settings, pending, log))


async def _judge_all(
    settings: Settings, pending: Iterator[tuple[str, list[Turn]]], log: LogFunction
) -> list[Judgement]:
    from distill_pipeline.models.errors import ProviderError  # aiohttp is slow to import
    from distill_pipeline.models.gateway import Gateway, GatewayStoppedError
    from distill_pipeline.models.limits import AttemptTimeout

    state_directory, redactor, version = (
        StateDirectory(settings.state_dir),
        Redactor.from_settings(settings),
        compute_judge_version(settings),
    )
    remaining = subtract_cost(settings, take_cost(settings)).model_copy(update={"shards": 1})
    gateway = Gateway(remaining, settings.concurrency, log)
    judgements: list[Judgement] = []
    errors: list[ProviderError] = []

    async def judge_next() -> bool:
        if gateway.is_stopped or (conversation := next(pending, None)) is None:
            return False
        content_id, turns = conversation
        prompt = build_conversation_prompt(redactor.redact([turns])[0])
        request = ModelRequest("judge", {"messages": [{"role": "user", "content": prompt}]})
        try:
            reply = await gateway.call(request, AttemptTimeout(settings.task_timeout), sample=0)
        except GatewayStoppedError:
            return False
        except ProviderError as error:
            errors.append(error)
            gateway.is_stopped |= error.is_fatal
        else:
            judgements.append(_build_judgement(content_id, version, reply, redactor))
            append_line(state_directory.judgements, to_json(judgements[-1]))
        return True

    async def work() -> None:
        while await judge_next():
            pass

    try:
        if await judge_next():  # alone, to learn what one costs before the budget is spread over many
            share = gateway.budget.get_used_fraction()
            workers = min(settings.concurrency, max(1, int(0.1 / share))) if share else settings.concurrency
            await asyncio.gather(*(work() for _ in range(workers)))
    finally:
        await gateway.close()
    if errors and (not judgements or any(error.is_fatal for error in errors)):
        raise RunError(f"The judge {settings.judge_model} failed: {gateway.remove_keys(str(errors[-1]))}")
    if errors:
        cause = gateway.remove_keys(str(errors[-1]))
        log(f"The judge failed on {len(errors)} runs, which the next run tries again: {cause}")
    return judgements


def _build_judgement(content_id: str, version: str, reply: ModelResponse, redactor: Redactor) -> Judgement:
    note = redactor.redact_text(reply.content.strip())[:MAX_NOTE_CHARS]
    return Judgement(content_id, version, parse_score(reply.content), note, CostTotals.from_response(reply))
