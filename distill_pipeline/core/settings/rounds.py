"""Settings of the rounds in which the student and the teacher try the unsolved tasks again."""

from distill_pipeline.core.settings.fields import SettingsGroup, setting


class RoundSettings(SettingsGroup):
    round_count: int = setting(1, "Rounds of sampling and training. Above 1 it needs student_model.", ge=1, le=20)
    teacher_round_count: int | None = setting(
        None, "The teacher takes part in so many rounds, and the student runs the rest alone. Unset, in all.", ge=1
    )
    student_samples: int = setting(8, "The student's attempts per unsolved task in each later round.", ge=1, le=1000)
