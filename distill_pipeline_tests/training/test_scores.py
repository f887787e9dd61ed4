import random

import pytest

from distill_pipeline.training.scores import EvaluationScore


def make_score(passes):
    return EvaluationScore(dict(enumerate(map(bool, passes))), mean_steps=1)


def test_wilson_interval():
    assert make_score([1] * 55 + [0] * 9).interval == pytest.approx((0.754, 0.924), abs=0.001)
    assert make_score([0] * 64).interval == pytest.approx((0, 0.057), abs=0.001)


def test_paired_interval_narrows_with_few_discordant_tasks():
    baseline = make_score([1] * 40 + [0] * 60)
    assert make_score([1] * 50 + [0] * 50).format_lead(baseline) == "+10 (+3 to +16)"
    assert make_score([0] * 50 + [1] * 50).format_lead(baseline) == "+10 (-9 to +28)"


def test_paired_interval_has_95_percent_coverage():
    rng, covered_count = random.Random(0), 0
    for _ in range(1000):
        first, second = zip(*rng.choices([(1, 1), (1, 0), (0, 1), (0, 0)], [30, 15, 5, 50], k=100), strict=True)
        _, low, high = make_score(first).compute_lead(make_score(second))
        covered_count += low <= 0.1 <= high
    assert 935 <= covered_count <= 975
