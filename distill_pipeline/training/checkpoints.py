"""The end of a student's train.py: resume from the last checkpoint, train, and save the model.

Only that script imports this module, and it needs nothing else of the package.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

_ELAPSED_FILE = "elapsed_seconds"  # written last, so a checkpoint that has it is complete


class CheckpointCallback(TrainerCallback):
    """Saves a checkpoint in `directory` every `interval_seconds`, and keeps only the latest complete one."""

    def __init__(self, directory: Path, interval_seconds: float) -> None:
        self._directory, self._interval_seconds = directory, interval_seconds
        complete = [path.parent for path in directory.glob(f"checkpoint-*/{_ELAPSED_FILE}")]
        self.latest = max(complete, key=lambda path: int(path.name.partition("-")[2]), default=None)
        self._delete_other_checkpoints()
        self._earlier_seconds = float((self.latest / _ELAPSED_FILE).read_text()) if self.latest else 0.0
        self._start_time = self._save_time = time.monotonic()
        self._parent_pid = os.getppid()

    @property
    def elapsed_seconds(self) -> float:
        """The time of this process, plus that of the steps in the checkpoint that it resumed from."""
        return self._earlier_seconds + time.monotonic() - self._start_time

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_due = time.monotonic() - self._save_time >= self._interval_seconds or self._is_orphaned()
        control.should_save = is_due and state.global_step < state.max_steps

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        checkpoint = self.latest = self._directory / f"checkpoint-{state.global_step}"
        temporary_path = checkpoint / f"{_ELAPSED_FILE}.tmp"
        temporary_path.write_text(str(self.elapsed_seconds))
        for path in checkpoint.iterdir():
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        temporary_path.rename(checkpoint / _ELAPSED_FILE)
        self._delete_other_checkpoints()
        self._save_time = time.monotonic()
        if self._is_orphaned():
            sys.exit(f"The parent process has exited. Training stops at {checkpoint.name}.")

    def _is_orphaned(self) -> bool:
        return os.getppid() != self._parent_pid

    def _delete_other_checkpoints(self) -> None:
        for path in set(self._directory.glob("checkpoint-*")) - {self.latest}:
            shutil.rmtree(path)


def train_and_save(trainer: Any, student_directory: str, checkpoint_seconds: float) -> None:
    """Write `model.tmp` and `training.json` in `student_directory`, and with LoRA also `adapter`."""
    directory = Path(student_directory)
    callback = CheckpointCallback(Path(trainer.args.output_dir), checkpoint_seconds)
    trainer.add_callback(callback)
    if callback.latest:
        print(f"Resuming from {callback.latest.name}.", file=sys.stderr)
    trainer.train(resume_from_checkpoint=callback.latest and str(callback.latest))
    cost = {"token_count": trainer.state.num_input_tokens_seen, "seconds": round(callback.elapsed_seconds, 1)}
    if hasattr(trainer.model, "merge_and_unload"):
        # Merged weights load without peft and without the base model, in Transformers and in vLLM.
        trainer.model.save_pretrained(directory / "adapter", selected_adapters=["default"])
        trainer.model.merge_and_unload().save_pretrained(directory / "model.tmp")
        trainer.processing_class.save_pretrained(directory / "model.tmp")
    else:
        trainer.save_model(str(directory / "model.tmp"))
    (directory / "training.json").write_text(json.dumps(cost))
