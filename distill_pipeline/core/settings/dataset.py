"""Settings of curation and release."""

import json
from typing import Annotated, Literal

from pydantic import BeforeValidator, NonNegativeInt

from distill_pipeline.core.settings.fields import ListCoercion, SettingsGroup, StringList, UserPath, setting

ConfigName = Literal["sft", "steps", "tools", "vision", "dpo", "kto", "judge", "reflexion"]
GroupLimits = Annotated[
    dict[str, NonNegativeInt], BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)
]


class TextSettings(SettingsGroup):
    keep_reasoning: bool = setting(True, "Publish the teacher's reasoning. It is always recorded.")
    train_on_failed_steps: bool = setting(False, "Give loss to steps whose tool or command failed.")
    token_limit: int | None = setting(None, "Drop what is longer than this many tokens. Nothing is cut.", ge=1)
    tokenizer: str | None = setting(None, "Model name or directory whose tokenizer and chat template measure lengths.")


class CurationSettings(TextSettings):
    passed_statuses: StringList = setting(["MAPPED"], "Statuses that count as passed.")
    filter: str | None = setting(None, "SQL condition on the curated table's columns that a run must meet.")
    withdraw: StringList = setting([], "Task ids to leave out of future versions.")
    keep_duplicates: bool = setting(False, "Keep runs that repeat an earlier run exactly.")
    keep_unparsable: bool = setting(False, "Keep runs in which the agent could not parse a reply.")
    best_n: int | None = setting(None, "Keep only the best N attempts per task.", ge=1)
    group_limits: GroupLimits = setting({}, "Most runs to keep for each value of a column, as in { topic = 200 }.")
    near_duplicates: float | None = setting(None, "Drop runs this similar to an earlier one.", ge=0.3, le=0.95)
    decontaminate: UserPath | None = setting(None, "An evaluation file. Runs that quote it are dropped.")
    validation_share: float = setting(0.1, "Share of new tasks that go to the validation split.", ge=0, le=1)


class RowSettings(TextSettings):
    formats: Annotated[list[ConfigName], ListCoercion] = setting(
        ["sft", "tools", "dpo", "judge", "reflexion"], "The dataset's configs.", min_length=1
    )


class ReleaseSettings(RowSettings):
    max_shrink_share: float = setting(0.3, "Block a version that loses more of the last one's rows.", ge=0, le=1)
    allow_shrink: bool = setting(False, "Release even if rows were lost past max_shrink_share.")
    hub_repo: str | None = setting(None, "Push each new version to this Hugging Face dataset repository.")
    hub_private: bool = setting(True, "Create hub_repo as private, and refuse to push to a public one.")
