from distill_pipeline.core.progress import ProgressReporter, format_status_counts


def collect_log_lines(timestamps):
    lines, now = [], [0]
    with ProgressReporter("Attempts", lines.append, lambda: now[0]) as progress:
        for done, now[0] in enumerate(timestamps, 1):
            progress.update(done, 100)
    return lines


def test_estimate_ignores_startup_and_log_interval_doubles():
    assert collect_log_lines([600 + 6 * step for step in range(100)]) == [
        "Attempts: 1 of 100",
        "Attempts: 6 of 100 (about 9 min left)",
        "Attempts: 16 of 100 (about 8 min left)",
        "Attempts: 36 of 100 (about 6 min left)",
        "Attempts: 76 of 100 (about 2 min left)",
    ]


def test_unstable_rate_gives_no_estimate():
    assert collect_log_lines([1, 1.1, 1.2, 1.3, 1.4, 1.5, 1.6, 90]) == ["Attempts: 8 of 100"]


def test_format_status_counts():
    assert (
        format_status_counts({"FAILED": 2, "MAPPED": 1200, "SKIPPED": 1, "PENDING": 0})
        == "1,200 passed, 1 wrong answer, 2 errors"
    )
