"""Parse log records in memory, without the store. This is much faster than a materialization."""

import json
from pathlib import Path

from distill_pipeline.core.settings.sources import Source
from distill_pipeline.ingest.detection import detect_record_format
from distill_pipeline.ingest.formats import FORMATS
from distill_pipeline.ingest.linking import build_conversations
from distill_pipeline.ingest.parse_results import Conversation, LoggedCall, SkippedItems


def parse_records(records, path="log.jsonl"):
    """Return the parse results of a file of `records`, with its calls linked into conversations."""
    source, lines = Source(path=Path(path)), [json.dumps(record).encode() for record in records]
    log_format = FORMATS[next(filter(None, map(detect_record_format, records)))]
    if log_format.read_session:
        results = list(log_format.read_session(enumerate(lines, 1), source))
    else:
        results = [result for line in lines for result in log_format.read_record(json.loads(line), source)]
    calls = [result for result in results if isinstance(result, LoggedCall)]
    return [result for result in results if not isinstance(result, LoggedCall)] + list(build_conversations(calls))


def parse_trajectories(records, path="log.jsonl"):
    return [result.trajectory for result in parse_records(records, path) if isinstance(result, Conversation)]


def parse_texts(records, path="log.jsonl"):
    """Return the texts of each conversation, with a star after each target."""
    trajectories = parse_trajectories(records, path)
    return [[message.text + "*" * message.is_target for message in one.messages] for one in trajectories]


def get_skip_reasons(records):
    return [result.reason for result in parse_records(records) if isinstance(result, SkippedItems) and result.count]
