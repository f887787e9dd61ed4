import json
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from distill_pipeline.errors import SkipTask
from distill_pipeline.rollout.agents.pmc import fetch_article
from distill_pipeline.tasks import SAMPLE_DIRECTORY
from distill_pipeline_tests.support.pipeline import read_task_statuses, release_dataset, run_agents
from distill_pipeline_tests.support.provider import code
from distill_pipeline_tests.support.server import LoopbackServer

TABLE = (SAMPLE_DIRECTORY / "articles/sample-trial/responses.csv").read_bytes()


class Bucket(LoopbackServer):
    """S3's ListObjectsV2 and GetObject, with one entry a page."""

    def __init__(self, objects):
        super().__init__()
        self.objects = objects

    def answer(self, method, path, headers, body):
        address = urlsplit(path)
        if address.path != "/":
            return 200, self.objects[unquote(address.path[1:])], {}
        query = {name: value for name, (value,) in parse_qs(address.query).items()}
        prefix, page = query["prefix"], int(query.get("continuation-token", 0))
        entries = {}
        for key in sorted(key for key in self.objects if key.startswith(prefix)):
            directory, slash, _ = key.removeprefix(prefix).partition(query["delimiter"])
            common = f"<CommonPrefixes><Prefix>{prefix}{directory}/</Prefix></CommonPrefixes>"
            entries[common if slash else f"<Contents><Key>{key}</Key><Size>9</Size></Contents>"] = None
        more = f"<NextContinuationToken>{page + 1}</NextContinuationToken>" * (page + 1 < len(entries))
        listing = f"<Prefix>{prefix}</Prefix>{''.join(list(entries)[page : page + 1])}{more}"
        return (
            200,
            f'<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">{listing}</ListBucketResult>'.encode(),
            {},
        )


def test_latest_version_is_fetched_and_licence_is_in_card(provider):
    objects = {
        "PMC12.9/old.csv": TABLE,
        "PMC12.10/PMC12.10.json": json.dumps({"license_code": "CC BY-NC"}).encode(),
        "PMC12.10/PMC12.10.xml": b"<article/>",
        "PMC12.10/figure.jpg": b"",
        "PMC12.10/table 1.csv": TABLE,
        "PMC123.11/other.csv": TABLE,
    }
    mapping = {"file": "table 1.csv", "subject": "Compound", "predicate": "treats", "object": "Condition"}
    provider.script = lambda request: code(f"final_answer({mapping})")
    with Bucket(objects) as bucket:
        settings = {"tasks": "pmc12,PMC99", "vocabulary": SAMPLE_DIRECTORY / "vocabulary.tsv", "pmc_url": bucket.url}
        run_agents(provider, **settings)
    assert read_task_statuses() == {"PMC12": "MAPPED", "PMC99": "SKIPPED"}
    assert {path.name for path in Path(".distill/articles/PMC12").iterdir()} == {
        "metadata.json",
        "PMC12.10.xml",
        "table 1.csv",
    }
    assert run_agents(provider, **settings).batch.attempts == 0
    release_dataset()
    assert "`CC BY-NC` (1)" in Path(".distill/datasets/latest/README.md").read_text()


OPEN, MANUSCRIPT = {"is_pmc_openaccess": True, "is_retracted": False}, {"is_pmc_openaccess": False}
RETRACTED = OPEN | {"is_retracted": True}


def with_versions(*versions):
    objects = {f"PMC1.{number}/table{number}.csv": TABLE for number in range(1, len(versions) + 1)}
    return Bucket(objects | {f"PMC1.{number}/PMC1.{number}.json": each for number, each in enumerate(versions, 1)})


@pytest.mark.parametrize(
    ("versions", "reason"),
    [([RETRACTED], "is retracted"), ([OPEN, RETRACTED], "is retracted"), ([MANUSCRIPT], "is not open access")],
)
def test_retracted_and_closed_articles_are_skipped_and_not_downloaded(versions, reason):
    with with_versions(*versions) as bucket, pytest.raises(SkipTask, match=f"PMC1 {reason}"):
        fetch_article(bucket.url, "PMC1", Path("PMC1"))
    assert not list(Path().rglob("*.csv"))


def test_open_version_is_preferred_to_later_manuscript():
    with with_versions(OPEN, MANUSCRIPT) as bucket:
        fetch_article(bucket.url, "PMC1", Path("PMC1"))
    assert [path.name for path in Path().rglob("*.csv")] == ["table1.csv"]


def test_cached_article_is_checked_for_open_access():
    Path("PMC1").mkdir()
    Path("PMC1/metadata.json").write_text(json.dumps(MANUSCRIPT))
    with with_versions() as bucket, pytest.raises(SkipTask, match="not open access"):
        fetch_article(bucket.url, "PMC1", Path("PMC1"))
