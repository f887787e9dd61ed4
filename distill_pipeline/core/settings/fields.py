"""The base class, field types and validators of the settings groups."""

import difflib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from distill_pipeline.errors import ConfigurationError


def _coerce_to_list(value: Any) -> Any:
    if isinstance(value, str):
        if value.lstrip().startswith("["):
            return json.loads(value)
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, Path | dict) else value


def reject_unknown_keys(keys: Iterable[str], known_keys: Iterable[str], origin: str) -> None:
    names = list(known_keys)
    for key in keys:
        if key not in names:
            nearest = difflib.get_close_matches(key, names, n=1, cutoff=0)[0]
            raise ConfigurationError(f"{origin}: unknown setting '{key}'. Did you mean '{nearest}'?")


ListCoercion = BeforeValidator(_coerce_to_list)
StringList = Annotated[list[Annotated[str, BeforeValidator(str)]], ListCoercion]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]


def setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class SettingsGroup(BaseModel):
    """The settings of one stage. A function takes the group that it needs, and `Settings` is all of them."""

    model_config = ConfigDict(frozen=True)

    def pick(self, *keys: str) -> dict[str, Any]:
        """Return the settings `keys` as plain JSON values, for fingerprints and manifests."""
        return self.model_dump(mode="json", include=set(keys))
