from pathlib import Path

from distill_pipeline_tests.migration.test_format_1 import unpack
from distill_pipeline_tests.support.pipeline import read_dataset_rows, release_dataset, run_agents


def test_runs_of_format_1_follow_edits_that_come_with_the_upgrade(provider):
    unpack()
    with Path("agent.py").open("a") as file:
        file.write("\ndef grade(task, answer):\n    return type(answer) is int and answer % 2 == 0\n")
    renumbered = Path("tasks.csv").read_text().replace("\nt", "\nq")
    Path("tasks.csv").write_text(renumbered.replace("q2,Add 2 ", "t2,Add 7 "))
    run_agents(provider)
    assert len(provider.paid) == 3  # the edited prompt, and the second call of the run that had lost its provider
    assert not release_dataset().problems
    own = [row["task_id"] for row in read_dataset_rows() if row["source_path"].startswith(".distill")]
    assert sorted(own) == ["q1", "q3", "q5", "t2"]
    assert run_agents(provider).batch.revalidated_count == 0
