"""The paths under state_dir that only the rollout stage uses."""

from pathlib import Path

from distill_pipeline.core.storage import StateDirectory


class RolloutDirectory(StateDirectory):
    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.work = root / "work"  # the work directories of the running attempts
        self.tool_calls = root / "memory" / "tool_calls.ndjson"
        self.abandoned_calls = root / "memory" / "abandoned_calls"
        self.tool_call_index = self.cache / "tool_calls.msgpack"
