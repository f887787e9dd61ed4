"""Corpora that other programs wrote."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, model_validator

from distill_pipeline.core.settings.fields import ListCoercion, SettingsGroup, UserPath, reject_unknown_keys, setting


class Source(BaseModel):
    """A state directory, or a file or folder of traces. In the name of a field, dots go into objects."""

    model_config = ConfigDict(frozen=True)

    path: UserPath
    format: str | None = None
    messages: str | None = None
    task_id: str | None = None
    outcome: str | None = None
    expected: str | None = None
    pass_value: str | float | None = None
    outcomes: UserPath | None = None
    judge: bool = False
    all_good: bool = False
    keep_deleted: bool | None = None  # unset, the format decides
    model_id: str = ""
    license: str = ""

    @model_validator(mode="before")
    @classmethod
    def _from_path_or_table(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return {"path": value}
        reject_unknown_keys(value, cls.model_fields, "sources")
        return value


class SourceSettings(SettingsGroup):
    sources: Annotated[list[Source], ListCoercion] = setting(
        [], "Other state directories, and files or folders of traces and logs, only read."
    )
    max_bad_line_share: float = setting(0.1, "Block the release when more of a file's lines are bad.", ge=0, le=1)
