"""Writes state directories the way `tablassert agent --distill` does, counters and stale notes included."""

import itertools
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

from distill_pipeline.core.messages.failures import STEP_ERROR

ENDINGS = ["passes", "low", "judged_down", "invalid", "reflexion_rescue", "rule_rescue", "no_calls", "max_steps"]


def to_repr_message(role, text):
    return {"role": role, "content": str([{"type": "text", "text": text}])}


class TablassertDirectory:
    def __init__(self, root="source"):
        self.root = Path(root)
        (self.root / "distill").mkdir(parents=True)
        self.records = self.root / "distill" / "records.ndjson"
        self.records.touch()
        self.endings = {}  # marker: how the run that wrote it ended
        self._ticks = itertools.count()

    def invoke(self, runs, **options):
        for _ in self.process(runs, **options):
            pass

    def process(self, runs, schema=1, records=True, judge=True, reflexion=True, has_null_reply=False):
        """One invocation on (pmc_id, ending, steps). It yields after each write, so it can be interleaved or killed."""
        path = self.root / "state.json"
        state = json.loads(path.read_text()) if path.exists() else {"records": {}, "metrics": {"map_threshold": 0.25}}
        invocation, indexes = f"{next(self._ticks):012x}", itertools.count()

        def write(file, line, pmc_id):
            stamp = datetime(2026, 9, 4, tzinfo=UTC) + timedelta(milliseconds=250 * next(self._ticks))
            tags = {"schema_version": 2, "run_id": f"{invocation}:{pmc_id}"} if schema == 2 else {}
            if records:
                with (self.root / "distill" / file).open("a", encoding="utf-8") as lines:
                    lines.write(json.dumps(line | tags | {"timestamp": stamp.isoformat()}, ensure_ascii=False) + "\n")

        def call(purpose, messages, reply, pmc_id):
            line = {"messages": [*messages, {"role": "assistant", "content": reply}], "purpose": purpose}
            line |= {"call_index": next(indexes), "model_id": f"{purpose}-model", "token_usage": None}
            write("records.ndjson", line | ({"pmc_id": pmc_id} if purpose == "agent" else {}), pmc_id)

        for pmc_id, ending, steps in runs:
            marker = f"RUN-{len(self.endings)}-"
            self.endings[marker] = "unfinished"
            fresh = {"attempts": 0, "coverage_history": [], "last_edits": ""}
            record = state["records"].setdefault(pmc_id, fresh)
            record.update(status="RUNNING", attempts=record["attempts"] + 1)
            path.write_text(json.dumps(state))
            yield
            history = [
                to_repr_message("system", 'You map tables.\nIt\'s "quoted" β\u2028.'),
                to_repr_message("user", f"New task:\nMap {pmc_id}."),
            ]
            if has_null_reply:
                call("agent", history, "None", pmc_id)
                history += [to_repr_message("tool-response", f"Error:\nNo reply.\nNow let's retry: {STEP_ERROR}!\n")]
            for step in range(0 if ending == "no_calls" else steps):
                action = "final_answer" if step == steps - 1 and ending != "max_steps" else "print"
                reply = f"Thought: step {step}.\n<code>\n{action}('{marker}')\n"
                call("agent", history, reply, pmc_id)
                yield
                history += [
                    to_repr_message("assistant", f"{reply}</code>"),
                    to_repr_message("tool-call", f"Calling tools:\n[{{'id': 'call_{step}'}}]"),
                    to_repr_message("tool-response", f"Observation:\nrow\\{step}"),
                ]
            if ending == "max_steps":
                prompt = [
                    to_repr_message("system", "An agent got stuck."),
                    *history[1:],
                    to_repr_message("user", "Give an answer."),
                ]
                call("agent", prompt, f"No config for {marker}", pmc_id)
                yield
            is_low = ending in ("low", "reflexion_rescue", "rule_rescue")
            if ending not in ("no_calls", "invalid", "max_steps"):
                record["coverage_history"].append(0.1 if is_low else 0.9)
            if ending == "reflexion_rescue" or (ending == "low" and reflexion):
                call("reflexion", [{"role": "user", "content": f"Mend {marker}"}], "a config", pmc_id)
                yield
            if ending.endswith("rescue"):
                record["coverage_history"].append(0.8)
                record["last_edits"] = "tier-2 LLM reflexion edit" if ending == "reflexion_rescue" else "added a regex"
            if is_low:
                record["attempts"] += 1
                path.write_text(json.dumps(state))
            has_passed = ending == "passes" or ending.endswith("rescue")
            if ending == "judged_down" or (has_passed and judge):
                call("judge", [{"role": "user", "content": f"Score {marker}"}], "score: 3", pmc_id)
                yield
            record.update(
                status="MAPPED" if has_passed else "SKIPPED", best_coverage=max([0, *record["coverage_history"][-1:]])
            )
            if schema == 2:
                outcome = {"record_type": "outcome", "pmc_id": pmc_id, "run_status": record["status"]}
                outcome |= {"coverage_history_len": len(record["coverage_history"]), "tool_calls": {"failed": 0}}
                write("outcomes.ndjson", outcome | {"coverage_pct": record["best_coverage"]}, pmc_id)
            path.write_text(json.dumps(state))
            self.endings[marker] = ending
            yield
