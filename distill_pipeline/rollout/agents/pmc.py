"""Fetch an article from PMC's open-access bucket, where each version is a prefix such as `PMC123.2/`."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

import requests
from requests.adapters import HTTPAdapter, Retry

from distill_pipeline.core.tables import MAX_FILE_BYTES, SHEET_SUFFIXES
from distill_pipeline.errors import SkipTask

METADATA = "metadata.json"
TIMEOUT_SECONDS = 60


def fetch_article(bucket: str, pmc_id: str, directory: Path) -> str:
    """Fill `directory` with the latest open version's tables and JATS, unless it is there. Returns the licence."""
    if not directory.exists():
        temporary_directory = directory.with_name(f".{directory.name}.tmp")
        shutil.rmtree(temporary_directory, ignore_errors=True)
        with requests.Session() as session:
            retry = Retry(total=3, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504))
            session.mount(bucket, HTTPAdapter(max_retries=retry))
            _download(session, bucket.rstrip("/"), pmc_id, temporary_directory)
        temporary_directory.rename(directory)
    metadata = json.loads((directory / METADATA).read_bytes()) if (directory / METADATA).exists() else {}
    if not _is_open_access(pmc_id, metadata):
        raise SkipTask(f"{pmc_id} is not open access.")
    return str(metadata.get("license_code") or "unknown")


def _is_open_access(pmc_id: str, metadata: dict[str, Any]) -> bool:
    """Return False for an author's manuscript, which may not be redistributed. Raise SkipTask if it is retracted."""
    if metadata.get("is_retracted"):
        raise SkipTask(f"{pmc_id} is retracted.")
    return metadata.get("is_pmc_openaccess") is not False


def _download(session: requests.Session, bucket: str, pmc_id: str, directory: Path) -> None:
    # The dot keeps PMC12 from matching PMC123.
    prefixes = [
        entry.findtext("{*}Prefix", "") for entry in _list_objects(session, bucket, f"{pmc_id}.", "CommonPrefixes")
    ]
    numbers = [prefix.removeprefix(f"{pmc_id}.").rstrip("/") for prefix in prefixes]
    if not (versions := [int(number) for number in numbers if number.isdecimal()]):
        raise SkipTask(f"{pmc_id} is not in PMC's open-access bucket.")
    for version in (f"{pmc_id}.{number}" for number in sorted(versions, reverse=True)):
        entries = _list_objects(session, bucket, f"{version}/", "Contents")
        sizes = {entry.findtext("{*}Key", ""): int(entry.findtext("{*}Size", "0")) for entry in entries}
        key = f"{version}/{version}.json"
        metadata = _get_object(session, bucket, key).json() if key in sizes else {}
        if _is_open_access(pmc_id, metadata):
            break
    else:
        raise SkipTask(f"{pmc_id} is not open access.")
    directory.mkdir(parents=True)
    (directory / METADATA).write_text(json.dumps(metadata))
    for key, size in sizes.items():
        name = PurePosixPath(key)  # only its last part is used: a listing never chooses where we write
        if name.suffix.lower() in SHEET_SUFFIXES | {".xml", ".nxml"} and size <= MAX_FILE_BYTES:
            with _get_object(session, bucket, key) as response, (directory / name.name).open("wb") as file:
                file.writelines(response.iter_content(1 << 20))


def _get_object(session: requests.Session, bucket: str, key: str) -> requests.Response:
    response = session.get(f"{bucket}/{quote(key)}", stream=True, timeout=TIMEOUT_SECONDS)
    response.raise_for_status()
    return response


def _list_objects(session: requests.Session, bucket: str, prefix: str, element: str) -> Iterator[ElementTree.Element]:
    """Yield each `element` of S3's paginated ListObjectsV2."""
    query = {"list-type": "2", "prefix": prefix, "delimiter": "/"}
    while True:
        response = session.get(f"{bucket}/", params=query, timeout=TIMEOUT_SECONDS)
        response.raise_for_status()
        page = ElementTree.fromstring(response.content)
        yield from page.iterfind(f"{{*}}{element}")
        if not (token := page.findtext("{*}NextContinuationToken")):
            return
        query["continuation-token"] = token
