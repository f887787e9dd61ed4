"""Where a source's verdicts come from: its own scores, a table, the judge, or nowhere."""

from pathlib import Path

import polars as pl
import pytest

from distill_pipeline.core.settings import load_settings
from distill_pipeline.dataset.curation.curate import judge_and_curate
from distill_pipeline.errors import PipelineError
from distill_pipeline.ingest.update import update_index
from distill_pipeline.ingest.verdicts import parse_label
from distill_pipeline.orchestration import build_definitions
from distill_pipeline_tests.support import logs
from distill_pipeline_tests.support.jobs import run_job
from distill_pipeline_tests.support.logs import reply, user
from distill_pipeline_tests.support.pipeline import (
    build_curated_table,
    discard_log,
    release_dataset,
    write_lines,
    write_tasks,
)
from distill_pipeline_tests.support.provider import code


@pytest.fixture
def sessions():
    Path("logs").mkdir()
    for name in ("good", "bad", "other"):
        write_lines(f"logs/{name}.jsonl", logs.claude_code(f"id-{name}", [user("Do it."), reply(f"A {name} answer.")]))


def get_statuses(table):
    return {Path(path).stem: status for path, status in table.select("source_path", "status").rows()}


def test_ungraded_runs_are_listed_with_advice(sessions):
    assert build_curated_table(sources="logs")["reject_reason"].to_list() == ["unjudged"] * 3
    with pytest.raises(PipelineError, match=r'(?s)3 of the runs.*path = "logs".*outcomes = .*judge = true.*all_good'):
        release_dataset(sources="logs")


def test_outcomes_table_grades_by_id_and_is_reloaded(sessions):
    sources = [{"path": "logs", "outcomes": "logs.csv"}]
    Path("logs.csv").write_text("Session_ID;Note;Passed\nID-good;;yes\nid-bad;wrong file;0\n")
    assert get_statuses(build_curated_table(sources=sources)) == {"good": "MAPPED", "bad": "SKIPPED", "other": None}
    Path("logs.csv").write_text("file,outcome\nother.jsonl,pass\n")
    assert get_statuses(build_curated_table(sources=sources)) == {"good": None, "bad": None, "other": "MAPPED"}
    Path("logs.csv").write_text("id,outcome\na,pass\na,fail\n")
    with pytest.raises(PipelineError, match="row 3: an earlier row gives 'a' another outcome"):
        build_curated_table(sources=sources)


def test_evaluation_scores_must_agree_or_be_selected():
    scores = [{"a": "C"}, {"a": "I"}, {"a": "P"}, {"a": "C", "b": 1}, {"a": "C", "b": {"safe": 0}}]
    write_lines(
        "log.jsonl", [logs.inspect_log(str(n), [user(str(n)), reply("x")], own)[0] for n, own in enumerate(scores)]
    )
    assert build_curated_table(sources="log.jsonl")["status"].to_list() == [
        "MAPPED",
        "SKIPPED",
        "SKIPPED",
        "MAPPED",
        None,
    ]
    assert build_curated_table(sources=[{"path": "log.jsonl", "outcome": "a"}])["status"][4] == "MAPPED"


def judge_sessions(provider, **settings):
    defaults = {"sources": [{"path": "logs", "judge": True}], "judge_model": "judge", "concurrency": 1}
    chosen = load_settings(provider.settings | defaults | settings)
    update_index(chosen, discard_log)
    judge_and_curate(chosen, discard_log)
    return get_statuses(pl.read_parquet(".distill/curated/runs.parquet"))


def test_judge_stays_under_budget_and_is_paid_once_for_each_text(sessions, provider):
    provider.script = lambda request: "Score: 0.2" if "bad answer" in str(request) else "Score: 0.9"
    assert list(judge_sessions(provider, budget_tokens=200).values()).count(None) == 1
    assert (
        judge_sessions(provider) == judge_sessions(provider) == {"good": "MAPPED", "bad": "SKIPPED", "other": "MAPPED"}
    )
    assert judge_sessions(provider, judge_threshold=0.1)["bad"] == "MAPPED"
    assert len(provider.paid) == 3

    secret = "sk-proj-" + "a1B2" * 12
    grown = [user("Do it."), reply("A good answer."), user(f"Use {secret}"), reply("A bad answer.")]
    write_lines("logs/good.jsonl", logs.claude_code("id-good", grown))
    assert judge_sessions(provider)["good"] == "SKIPPED"
    assert len(provider.paid) == 4 and secret not in str(provider.paid)


@pytest.mark.slow
def test_judge_gets_only_budget_that_agent_runs_left(sessions, provider):
    write_tasks(1)
    provider.script = lambda request: "Score: 0.9" if request["model"] == "judge" else code("final_answer(-1)")
    values = {"tasks": "tasks.csv", "sources": [{"path": "logs", "judge": True}], "judge_model": "judge"}
    run_job(build_definitions(**values | provider.settings, concurrency=1, budget_tokens=330))
    assert [request["model"] for request, _ in provider.paid] == ["teacher", "judge", "judge"]


def test_missing_or_failing_judge_raises(sessions, provider):
    with pytest.raises(PipelineError, match="needs `judge_model`"):
        judge_sessions(provider, judge_model=None)
    provider.script = lambda _: (401, {"error": {"message": "Wrong key"}}, {})
    with pytest.raises(PipelineError, match=r"The judge judge failed.*Wrong key"):
        judge_sessions(provider)


def test_label_parsing_normalizes_text():
    assert [parse_label(word, None)[0] for word in ("Pass.", "ＰＡＳＳ", " fail!")] == ["MAPPED", "MAPPED", "SKIPPED"]
