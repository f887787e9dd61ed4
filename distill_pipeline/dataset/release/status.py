"""The result of the last attempt to release, which the review page reports."""

import msgspec

from distill_pipeline.core.storage import StateDirectory, read_cache


class ReleaseStatus(msgspec.Struct, frozen=True):
    released_data_version: str = ""  # of the curated table, if `latest` was made from it
    problem: str = ""  # why the release was blocked; redacted


def read_release_status(state: StateDirectory) -> ReleaseStatus:
    return read_cache(state.release_status, ReleaseStatus) or ReleaseStatus()
