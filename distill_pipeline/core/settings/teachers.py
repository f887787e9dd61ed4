"""Which models are called, within which limits, and at what price."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, model_validator

from distill_pipeline.core.settings.fields import ListCoercion, SettingsGroup, reject_unknown_keys, setting

LOCAL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SECRET_KEYS = ("api_key", "judge_api_key", "served_api_key", "gateway_key", "headers")
# The pipeline writes these fields of a request itself, and reads one whole reply.
RESERVED_FIELDS = ("model", "messages", "tools", "stream", "n")
_SECRET_HEADER = re.compile(r"auth|key|token|secret|cookie|password|credential|signature", re.IGNORECASE)
_PUBLIC_HEADER = re.compile(r"(version|beta|title|referer|agent|type)$", re.IGNORECASE)
_TOKEN_SHAPE = re.compile(r"(?=.*\d)(?:\w+ )?[\w.~+/=-]{16,}")


def _check_address(address: str) -> str:
    if not address.startswith(("http://", "https://")):
        raise ValueError("must start with http:// or https://")
    return address


def _check_request(fields: dict[str, Any]) -> dict[str, Any]:
    if reserved := [name for name in RESERVED_FIELDS if name in fields]:
        raise ValueError(f"'{reserved[0]}' is set by the pipeline")
    return fields


def _check_headers(headers: dict[str, SecretStr]) -> dict[str, SecretStr]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII) or not value.get_secret_value().isprintable():
            raise ValueError("a name must be one word, and a value one line")
    return headers


def _to_header_value(value: Any) -> Any:
    if isinstance(value, int | float):
        return json.dumps(value)
    return value.strip() if isinstance(value, str) else value


_FromJson = BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)
Address = Annotated[str, AfterValidator(_check_address)]
RequestFields = Annotated[dict[str, Any], _FromJson, AfterValidator(_check_request)]
Headers = Annotated[
    dict[str, Annotated[SecretStr, BeforeValidator(_to_header_value)]], _FromJson, AfterValidator(_check_headers)
]


class StrongerTeacher(BaseModel):
    """One table of `stronger_teachers`. It names its key's variable, so that the table holds no secret."""

    model_config = ConfigDict(frozen=True)

    model_id: str = Field(min_length=1)
    api_base: Address | None = None
    api_key_env: str | None = Field(default=None, pattern=r"^[A-Za-z_]\w*$")
    request: RequestFields | None = None
    price_input: float | None = Field(default=None, ge=0)
    price_output: float | None = Field(default=None, ge=0)
    price_cached_input: float | None = Field(default=None, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _parse_name_or_table(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return {"model_id": value}
        reject_unknown_keys(value, cls.model_fields, "stronger_teachers")
        return value


class Endpoint(StrongerTeacher):
    """All that it takes to call one model and to price its replies."""

    api_key: SecretStr | None = None
    headers: dict[str, SecretStr] = {}
    model_directory: Path | None = None  # of a local model whose `model_id` is only a label

    @property
    def is_litellm(self) -> bool:
        return self.model_id.startswith("litellm/")

    @property
    def is_local(self) -> bool:
        return not (self.is_litellm or self.api_base or self.api_key or self.api_key_env)

    @property
    def api(self) -> str:
        """Whose API it speaks, by LiteLLM's name for it."""
        return self.model_id.split("/")[1] if self.is_litellm else "openai"

    def inherit_provider_defaults(self, first: Endpoint) -> Endpoint:
        """Fill unset fields from `first` if both are at one provider. No key goes to another provider."""
        if self.api != first.api or self.api_base not in (None, first.api_base):
            return self
        shared = {
            "api_base": first.api_base,
            "api_key": self.api_key if self.api_key or self.api_key_env else first.api_key,
            "headers": first.headers,
            "request": first.request if self.request is None else self.request,
        }
        return self.model_copy(update=shared)


class TeacherSettings(SettingsGroup):
    model_id: str = setting(LOCAL_MODEL, "The teacher. Local unless api_base or api_key is set, or it is litellm/...")
    api_base: Address | None = setting(None, "An OpenAI-compatible endpoint. With only api_key set, OpenAI's own.")
    api_key: SecretStr | None = setting(None, "The teacher's key.")
    temperature: float | None = setting(None, "Sampling temperature. Unset, the provider's own.", ge=0)
    max_tokens: int | None = setting(None, "Longest reply. Unset, the provider's own; 256 for a local model.", ge=1)
    request: RequestFields | None = setting(None, "A table merged into the body of each request.")
    headers: Headers | None = setting(None, "A table merged into the headers of each request.")
    is_student: bool = setting(False, "model_id was trained on sft rows, and is served its prompts in their form.")
    stronger_teachers: Annotated[list[StrongerTeacher], ListCoercion] = setting(
        [], "More teachers, in order. Each gets only the tasks that those before it did not pass."
    )
    judge_model: str | None = setting(None, "A model that scores each passing answer.")
    judge_api_base: Address | None = setting(None, "The judge's endpoint, if it is not the teacher's.")
    judge_api_key: SecretStr | None = setting(None, "The key for judge_api_base.")
    judge_request: RequestFields | None = setting(None, "The judge's request, if it differs.")
    user_model: str | None = setting(None, "Plays the user of each task that has a user_instructions column.")
    gateway_key: SecretStr | None = setting(None, "What clients of the gateway command send. Unset, one is generated.")

    max_retries: int = setting(5, "Retries of a call after a server error or a dropped connection.", ge=0)
    requests_per_minute: float | None = setting(None, "Limit on calls per minute.", gt=0)
    tokens_per_minute: float | None = setting(None, "Limit on tokens per minute.", gt=0)
    budget_tokens: int | None = setting(None, "Cap on the tokens of one materialization.", ge=0)
    budget_usd: float | None = setting(None, "Cap on the cost of one materialization.", ge=0)
    price_input: float | None = setting(None, "USD per million input tokens. Unset, the list price.", ge=0)
    price_output: float | None = setting(None, "USD per million output tokens. Unset, the list price.", ge=0)
    price_cached_input: float | None = setting(None, "USD per million input tokens read from a cache.", ge=0)
    judge_price_input: float | None = setting(None, "The judge's price_input, if it differs.", ge=0)
    judge_price_output: float | None = setting(None, "The judge's price_output, if it differs.", ge=0)

    @property
    def has_budget(self) -> bool:
        return self.budget_tokens is not None or self.budget_usd is not None

    @property
    def teachers(self) -> list[Endpoint]:
        """`model_id`, then the `stronger_teachers`, then any `round_student`."""
        own = {name: getattr(self, name) for name in Endpoint.model_fields if hasattr(self, name)}
        first = Endpoint.model_validate(own | {"headers": self.headers or {}})
        stronger = [
            Endpoint(**dict(teacher), api_key=_read_key_variable(teacher.api_key_env)).inherit_provider_defaults(first)
            for teacher in self.stronger_teachers
        ]
        return [first, *stronger, *filter(None, [self.round_student])]

    @property
    def round_student(self) -> Endpoint | None:
        """The only model that gets attempts, while a round's student tries the unsolved tasks."""
        return None

    @property
    def student_id(self) -> str | None:
        """The model that receives its prompts in the form of the `sft` rows, and no retrieved examples."""
        if self.round_student:
            return self.round_student.model_id
        return self.model_id if self.is_student else None

    @property
    def judge(self) -> Endpoint | None:
        if not self.judge_model:
            return None
        return Endpoint(
            model_id=self.judge_model,
            api_base=self.judge_api_base,
            api_key=self.judge_api_key,
            request=self.judge_request,
            price_input=self.price_input if self.judge_price_input is None else self.judge_price_input,
            price_output=self.price_output if self.judge_price_output is None else self.judge_price_output,
            price_cached_input=self.price_cached_input if self.judge_price_input is None else None,
        ).inherit_provider_defaults(self.teachers[0])

    @property
    def user(self) -> Endpoint | None:
        if not self.user_model:
            return None
        prices = {name: getattr(self, name) for name in ("price_input", "price_output", "price_cached_input")}
        return Endpoint(model_id=self.user_model, **prices).inherit_provider_defaults(self.teachers[0])

    @property
    def auxiliary_models(self) -> dict[str, Endpoint]:
        """The models other than the teachers, by the `purpose` of their calls."""
        return {purpose: endpoint for purpose, endpoint in {"judge": self.judge, "user": self.user}.items() if endpoint}

    @property
    def secrets(self) -> list[str]:
        """Every configured key, and each header value that is named or shaped like one."""
        keys = [self.api_key, self.judge_api_key, self.gateway_key]
        keys += [_read_key_variable(teacher.api_key_env) for teacher in self.stronger_teachers]
        secrets = [key.get_secret_value().strip() for key in keys if key]
        for name, secret in (self.headers or {}).items():
            value = secret.get_secret_value()
            if _SECRET_HEADER.search(name) or (_TOKEN_SHAPE.fullmatch(value) and not _PUBLIC_HEADER.search(name)):
                secrets += [value, value.rpartition(" ")[2]]  # also without its "Bearer"
        return list(dict.fromkeys(filter(None, secrets)))


def _read_key_variable(variable: str | None) -> SecretStr | None:
    key = os.environ.get(variable or "", "").strip()
    return SecretStr(key) if key else None
