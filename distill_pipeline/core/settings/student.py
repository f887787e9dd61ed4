"""Settings of the student's prompt and fine-tuning."""

from distill_pipeline.core.settings.fields import SettingsGroup, setting


class StudentSettings(SettingsGroup):
    student_model: str | None = setting(None, "Fine-tune and evaluate this model on each new version.")
    student_system_prompt: str | None = setting(
        None, "The student's system prompt, in place of the agent's: in training, in exports and with is_student."
    )
    student_steps: int = setting(200, "Optimizer steps of the fine-tuning.", ge=1)
    student_batch_size: int = setting(4, "Conversations per optimizer step.", ge=1)
    student_learning_rate: float = setting(2e-4, "Peak learning rate of the fine-tuning.", gt=0)
    student_final_reply_limit: int | None = setting(
        None, "At most so many training rows end in the same reply. The others end at their previous target.", ge=1
    )
    student_lora_rank: int | None = setting(None, "Train a LoRA adapter of this rank. Unset, all weights.", ge=1)
    student_checkpoint_seconds: float = setting(300, "Time between two checkpoints of the fine-tuning.", ge=0)
    student_seed: int = setting(42, "Seed of the fine-tuning, which decides the order of the rows.", ge=0, lt=2**32)
