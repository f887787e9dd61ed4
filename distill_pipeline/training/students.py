"""A student to evaluate, trained here or served elsewhere, and the link `students/best`."""

import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from pydantic import SecretStr

from distill_pipeline.core.identity import compute_version
from distill_pipeline.core.settings import Settings
from distill_pipeline.core.settings.teachers import Endpoint
from distill_pipeline.core.storage import StateDirectory, read_cache, write_json
from distill_pipeline.errors import ConfigurationError, StateError
from distill_pipeline.training.fine_tuning import locate_student

_SPEC_FILE = "student.json"
_PLACEHOLDER_KEY = SecretStr("EMPTY")


class StudentSpec(msgspec.Struct, frozen=True):
    """The content of `student.json`: what decides a student's prompts and replies. It holds no address or key."""

    served_model_id: str | None = None  # None for a student that has its weights in the directory `model`
    revision: str | None = None
    is_student: bool = True
    system_prompt: str | None = None
    request: dict[str, Any] | None = None


@dataclass(frozen=True)
class Student:
    directory: Path  # in `students`
    spec: StudentSpec
    api_base: str | None = None
    api_key: SecretStr | None = None
    is_available: bool = True  # False if only its stored answers can be used

    @property
    def name(self) -> str:
        served_model_id = self.spec.served_model_id
        return f"{served_model_id} ({self.directory.name})" if served_model_id else self.directory.name

    @property
    def endpoint(self) -> Endpoint:
        model_id = self.spec.served_model_id or str(self.directory / "model")
        return Endpoint(model_id=model_id, api_base=self.api_base, api_key=self.api_key, request=self.spec.request)

    def save_spec(self) -> None:
        write_json(self.directory / _SPEC_FILE, self.spec)


def find_trained_student(settings: Settings) -> Student:
    """Return the student that `train_student` has trained on the latest version."""
    directory, _ = locate_student(settings)
    if not (directory / "model").exists():
        raise StateError(f"There is no student in {directory} yet. Materialize student_model first.")
    return Student(directory, StudentSpec(system_prompt=settings.student_system_prompt))


def create_served_student(settings: Settings) -> Student:
    """Return the student `served_model_id`.

    Its weights can change while its id stays, so without `served_revision` it gets a new directory each time.
    """
    if not settings.served_model_id:
        raise ConfigurationError("No model to evaluate: pass --model-id, or set served_model_id.")
    system_prompt = settings.student_system_prompt if settings.served_is_student else None
    spec = StudentSpec(
        settings.served_model_id,
        settings.served_revision,
        settings.served_is_student,
        system_prompt,
        settings.served_request,
    )
    if spec.revision:
        name = compute_version(**msgspec.structs.asdict(spec))
    else:
        name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
    api_key = settings.served_api_key
    if not api_key and settings.served_api_base and settings.served_model_id.startswith("litellm/"):
        api_key = _PLACEHOLDER_KEY  # LiteLLM would send <PROVIDER>_API_KEY, which may be the teacher's
    directory = StateDirectory(settings.state_dir).students / f"served-{name}"
    return Student(directory, spec, settings.served_api_base, api_key)


def get_best_link(settings: Settings) -> Path:
    return StateDirectory(settings.state_dir).students / "best"


def read_best_student(settings: Settings) -> Student | None:
    """Return the target of `students/best`, or None if there is no such link or `reset_best_student` is set."""
    link = get_best_link(settings)
    if settings.reset_best_student or not link.exists(follow_symlinks=False):
        return None
    directory = link.parent / link.readlink() if link.is_symlink() else link  # a copy may have followed the link
    if (spec := read_cache(directory / _SPEC_FILE, StudentSpec)) is None:
        raise ConfigurationError(
            f"{link} points to {directory}, whose {_SPEC_FILE} is missing or invalid. "
            "Restore it, or set reset_best_student for one run."
        )
    # A served model is not called again: its endpoint may be gone, or serve other weights by now.
    return Student(directory, spec, is_available=(directory / "model").exists())
