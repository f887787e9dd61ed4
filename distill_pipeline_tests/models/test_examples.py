"""The example project and the settings in the teachers' manual work as written."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from distill_pipeline.core.settings import load_settings
from distill_pipeline_tests.support.pipeline import REPO, get_reject_reasons, read_task_statuses, run_agents
from distill_pipeline_tests.support.provider import code, step_of
from distill_pipeline_tests.test_docs import write_example


def test_the_geoquery_agent_only_reads_and_its_grader_ignores_order(provider):
    shutil.copytree(REPO / "examples/geoquery", ".", dirs_exist_ok=True)
    with closing(sqlite3.connect("geography.sqlite")) as database:
        database.executescript("CREATE TABLE lake(name, area); INSERT INTO lake VALUES ('tahoe', '497'), ('erie', 9)")
    queries = {
        "names": "SELECT name FROM lake",
        "areas": "SELECT area FROM lake",
        "wrong": "SELECT name FROM lake LIMIT 1",
        "writes": "ATTACH 'other.sqlite' AS other",
    }
    expected = dict.fromkeys(queries, '"[""erie"", ""tahoe""]"') | {"areas": '"[9.0, 497]"'}
    rows = [f"{name},{name},{values}" for name, values in expected.items()]
    Path("train.csv").write_text("\n".join(["id,prompt,expected", *rows]))
    Path("test.csv").write_text("id,prompt,expected\nother,other,[]")

    def script(request):
        query = queries[request["messages"][1]["content"].split()[-1]]
        return code("final_answer(rows)" if step_of(request) else f"rows = sql({query!r})")

    provider.script = script
    run_agents(provider, tasks="train.csv", samples=1)
    assert read_task_statuses() == {"names": "MAPPED", "areas": "MAPPED", "wrong": "SKIPPED", "writes": "SKIPPED"}
    assert get_reject_reasons().count(None) == 2
    assert not Path("other.sqlite").exists()


def test_the_manuals_settings(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "second")
    (teacher,) = load_settings(file=Path(write_example("options.toml"))).teachers
    assert (teacher.request["seed"], list(teacher.headers)) == (7, ["X-Title"])
    _, stronger = load_settings({"api_key": "first"}, Path(write_example("cascade.toml"))).teachers
    assert (stronger.request, stronger.api_key.get_secret_value()) == ({"reasoning_effort": "high"}, "second")
