"""Settings of the evaluation and its gate. None of them affects a student's directory hash."""

from pydantic import SecretStr

from distill_pipeline.core.settings.fields import SettingsGroup, setting
from distill_pipeline.core.settings.teachers import Address, RequestFields


class EvaluationSettings(SettingsGroup):
    served_model_id: str | None = setting(None, "Evaluate this model, which was trained elsewhere.")
    served_api_base: Address | None = setting(None, "The OpenAI-compatible endpoint of served_model_id.")
    served_api_key: SecretStr | None = setting(None, "The key for served_api_base, which never gets api_key.")
    served_request: RequestFields | None = setting(None, "A table merged into each request to served_model_id.")
    served_revision: str | None = setting(None, "Names the served weights. Unset, no stored answer is reused.")
    served_is_student: bool = setting(True, "As is_student, for served_model_id.")
    student_price_input: float | None = setting(None, "The price_input of a student, served or local.", ge=0)
    student_price_output: float | None = setting(None, "The price_output of a student, served or local.", ge=0)
    promote_student: bool = setting(True, "Point students/best at a student that passes the gate.")
    reset_best_student: bool = setting(False, "Ignore the best student so far in this run.")
