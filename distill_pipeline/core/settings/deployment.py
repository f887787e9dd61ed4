"""Settings of the state's location, the schedule and the executor."""

import re
from pathlib import Path
from typing import Any

from pydantic import field_validator

from distill_pipeline.core.settings.fields import SettingsGroup, UserPath, setting


class DeploymentSettings(SettingsGroup):
    state_dir: UserPath = setting(Path(".distill"), "Where everything is written.")
    state_url: str | None = setting(
        None, "An s3://, gs:// or az:// prefix that holds the state between runs.", pattern=r"^(s3|gs|az|abfss?)://\w"
    )
    lease_seconds: float = setting(60, "How long state_url stays locked after its writer has died.", ge=2)
    schedule_cron: str = setting("0 2 * * *", "When the nightly run starts.")
    schedule_timezone: str = setting("UTC", "The time zone of schedule_cron.")
    review_port: int = setting(8377, "The port of `distill-pipeline review`, which the assets link to.", ge=0, le=65535)
    ray_address: str | None = setting(None, "Run the steps as jobs on the Ray cluster with this dashboard address.")
    shards: int | None = setting(None, "Parts that agent_runs is split into. Unset, 1, or 2 on Ray.", ge=1, le=256)

    @field_validator("state_dir", mode="before")
    @classmethod
    def _reject_url(cls, value: Any) -> Any:
        # `Path` has already collapsed the two slashes of a command-line option.
        if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", str(value)):
            raise ValueError("it must be a local directory, not a URL. To use an object store, set state_url")
        return value
