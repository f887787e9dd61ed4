from pathlib import Path

import pytest

from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.settings import load_settings
from distill_pipeline.dataset.release.raw_export import export_records
from distill_pipeline.rollout.agents import table_mapper
from distill_pipeline.tasks import SAMPLE_DIRECTORY, Task, load_tasks
from distill_pipeline_tests.support.mapper_script import read_the_observation
from distill_pipeline_tests.support.pipeline import (
    RECORDS,
    build_curated_table,
    read_dataset_rows,
    read_task_statuses,
    release_dataset,
    run_agents,
    write_tasks,
)

GOOD = {"file": "supplement.xlsx", "sheet": "Hits", "subject": "Molecule", "predicate": "targets", "object": "Target"}


def article(name, threshold="0.25"):
    fields = {"vocabulary": str(SAMPLE_DIRECTORY / "vocabulary.tsv"), "map_threshold": threshold}
    return Task(name, "", fields=fields, folder=str(SAMPLE_DIRECTORY / "articles" / name))


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"file": "s.xlsx"}, "Use 'supplement.xlsx'"),
        ({"sheet": "Plates"}, "sheet 'Hits'"),
        ({"predicate": "treats"}, "Use predicate 'targets'"),
        ({"subject": "Target", "object": "Molecule"}, "Use subject 'Molecule'"),
        ({"object": "Inhibition"}, "holds no known names"),
        ({"object": "Molecule"}, "two different columns"),
    ],
)
def test_feedback_names_required_change(change, advice):
    verdict = table_mapper.grade(article("sample-screen"), GOOD | change)
    assert not verdict["passed"]
    assert advice in verdict["feedback"]


def test_coverage_must_reach_threshold():
    answer = 'Here: {"file": "affinity.csv", "subject": "ligand", "predicate": "targets", "object": "Protein"}'
    verdicts = [table_mapper.grade(article("sample-binding", threshold), answer) for threshold in ("0.8", "0.9")]
    assert [(verdict["passed"], verdict["score"]) for verdict in verdicts] == [(True, 0.875), (False, 0.875)]


def test_sample_passes_and_is_excluded_from_user_data(provider):
    script, provider.script = provider.script, read_the_observation
    assert run_agents(provider, tasks=[]).task_statuses == {"MAPPED": 7, "SKIPPED": 1}
    assert read_task_statuses()["sample-weather"] == "SKIPPED"
    assert release_dataset().manifest.is_sample
    assert len(load_tasks(load_settings())) == 8

    write_tasks(1)
    provider.script = script
    run_agents(provider)
    assert not release_dataset(tasks="tasks.csv").problems
    assert [row["task_id"] for row in read_dataset_rows()] == ["t0"]
    assert load_tasks(load_settings()) == []
    assert export_records(RECORDS.parent, Path("out"), Redactor(), print) == 2
    assert build_curated_table()["reject_reason"].to_list() == ["sample"] * 8 + [None]


def test_article_without_tables_makes_no_call(provider):
    Path("articles/bare").mkdir(parents=True)
    Path("articles/bare/broken.xlsx").write_text("not a workbook")
    summary = run_agents(provider, tasks="articles", vocabulary=SAMPLE_DIRECTORY / "vocabulary.tsv")
    assert "broken.xlsx: not a readable workbook" in summary.tasks.commonest_failures[0][0]
    assert (read_task_statuses(), provider.paid) == ({"bare": "SKIPPED"}, [])
