"""Short ways to drive the stages and read what they wrote."""

import json
import os
import subprocess
import sys
from pathlib import Path

import polars as pl

from distill_pipeline.core.settings import load_settings
from distill_pipeline.dataset.curation.curate import curate
from distill_pipeline.dataset.release.manifest import read_manifest
from distill_pipeline.dataset.release.publish import publish_version
from distill_pipeline.dataset.release.reading import read_rows
from distill_pipeline.ingest.update import update_index
from distill_pipeline.rollout.batch import run_batch

REPO = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
MATERIALIZE = [str(BIN / "dagster"), "asset", "materialize", "--select", "*", "-m", "distill_pipeline.definitions"]
ALL_FORMATS = ["sft", "steps", "tools", "dpo", "kto", "judge", "reflexion"]
RECORDS, OUTCOMES = Path(".distill/distill/records.ndjson"), Path(".distill/distill/outcomes.ndjson")


def discard_log(message):
    pass


def write_tasks(count, wrong=()):
    rows = [f"t{n},Add {n} and 1.,{n + 1 + (n in wrong)}" for n in range(count)]
    Path("tasks.csv").write_text("\n".join(["id,prompt,expected", *rows]))


def run_agents(provider, **settings):
    return run_batch(load_settings({"tasks": "tasks.csv"} | provider.settings | settings), discard_log)


def build_curated_table(**settings):
    chosen = load_settings(settings)
    update_index(chosen, discard_log)
    curate(chosen, discard_log)
    return pl.read_parquet(chosen.state_dir / "curated" / "runs.parquet", glob=False)


def get_reject_reasons(**settings):
    return build_curated_table(**settings)["reject_reason"].to_list()


def release_dataset(**settings):
    settings = {"formats": ALL_FORMATS} | settings
    build_curated_table(**settings)
    return publish_version(load_settings(settings), discard_log)


def read_dataset_rows(config="sft", state_dir=".distill", splits=("train", "validation")):
    directory = Path(state_dir) / "datasets" / "latest"
    found = [row for split in splits for row in read_rows(directory, read_manifest(directory), config, split)]
    return sorted(found, key=lambda row: (row["source_path"], row["source_line"]))


def get_dataset_content(state_dir):
    """A dataset without the places of its rows in the raw file, which depend on timing."""
    return sorted(
        (split, row["task_id"], row["run_id"], json.dumps(row["messages"]))
        for split in ("train", "validation")
        for row in read_dataset_rows("sft", state_dir, [split])
    )


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().split(b"\n") if line]


def write_lines(path, values):
    Path(path).write_text("".join(json.dumps(value) + "\n" for value in values))


def read_task_statuses():
    return {
        task: record["status"]
        for task, record in json.loads(Path(".distill/state.json").read_text())["records"].items()
    }


def make_chat(question, answer, **fields):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **fields}


def make_tool_call(call_id, name, arguments):
    return {"id": str(call_id), "type": "function", "function": {"name": name, "arguments": arguments}}


def write_traces(values, **source):
    """Writes a trace file, and returns the `sources` that reads it."""
    write_lines("traces.jsonl", values)
    return [{"path": "traces.jsonl"} | (source or {"all_good": True})]


def build_environment(**settings):
    return os.environ | {f"DISTILL_{key.upper()}": str(value) for key, value in settings.items()}


def materialize(**settings):
    return subprocess.run(MATERIALIZE, env=build_environment(**settings), text=True, capture_output=True, timeout=600)


def load_hf_dataset(*args, **options):
    from datasets import load_dataset

    return load_dataset(*args, cache_dir="datasets-cache", **options)
