"""One corpus in a Dagster project: its names, its settings, and the context in which each of its steps runs."""

import logging
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import dagster as dg

from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.remote import lease_state
from distill_pipeline.core.settings import Settings, apply_upstream_tasks, load_settings
from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.errors import PipelineError
from distill_pipeline.orchestration.exit_summary import register_exit_message
from distill_pipeline.orchestration.killed_runs import track_run_process

StepContext = dg.OpExecutionContext | dg.AssetExecutionContext


@dataclass(frozen=True)
class CorpusPipeline:
    """The arguments of `build_definitions`, which documents them."""

    key_prefix: str | None
    overrides: Mapping[str, Any]
    settings_file: Path | None
    tasks_asset: dg.AssetIn | None
    deps: Sequence[dg.AssetKey]
    automation_condition: dg.AutomationCondition | None
    pool: str | None
    is_standalone: bool  # it chooses the code location's executor and loggers

    def get_name(self, base_name: str) -> str:
        return f"{self.key_prefix}_{base_name}" if self.key_prefix else base_name

    def get_asset_key(self, asset_name: str) -> dg.AssetKey:
        return dg.AssetKey([self.key_prefix, asset_name] if self.key_prefix else asset_name)

    @property
    def resource_key(self) -> str:
        return self.get_name("settings")

    @property
    def op_options(self) -> dict[str, Any]:
        """The arguments that every op shares."""
        return {"required_resource_keys": {self.resource_key}, "pool": self.pool}

    @property
    def asset_options(self) -> dict[str, Any]:
        """The arguments that every executable asset shares."""
        return {"group_name": self.get_name("distill"), "automation_condition": self.automation_condition}

    def load_settings(self, run_overrides: Mapping[str, Any] | None = None) -> Settings:
        """Load the settings. A key whose value in `run_overrides` is None is reset to its default."""
        run_overrides = run_overrides or {}
        defaults = {"state_dir": Path(".distill", self.key_prefix)} if self.key_prefix else {}
        reset_keys = [key for key, value in run_overrides.items() if value is None]
        return load_settings({**self.overrides, **run_overrides}, self.settings_file, defaults, reset_keys)

    @contextmanager
    def open_step(
        self, context: StepContext, is_shard: bool = False, audits_objects: bool = False
    ) -> Iterator[Settings]:
        """Yield the run's settings, and redact the step's log and any error that ends it.

        With `state_url`, the state is leased and restored first. The steps of one run with `is_shard` share the lease.
        A `PipelineError` fails the step with its message alone, and is not retried.
        """
        redactor, is_bug = Redactor(), False
        try:
            settings = self.load_settings(getattr(context.resources, self.resource_key))
            redactor = Redactor.from_settings(settings)
            context.log.addFilter(partial(_redact_log_record, redactor))
            if self.is_standalone and not settings.ray_address:  # otherwise each step may have its own process
                track_run_process(context.instance, context.run.run_id)
            lease_group = f"{context.run.run_id}/{context.retry_number}" if is_shard else None
            with lease_state(settings, context.log.info, lease_group, audits_objects):
                yield apply_upstream_tasks(settings)
        except PipelineError as error:
            message = str(error)
        except OSError as error:
            message = f"{error}. Finished work is kept, and the next run resumes from it."
        except Exception:  # Dagster would store the traceback unredacted
            message, is_bug = traceback.format_exc(), True
        else:
            return
        message = redactor.redact_text(message)
        register_exit_message(message)
        raise dg.Failure(message, allow_retries=is_bug) from None


def get_report_directory(context: StepContext, state_dir: Path) -> Path:
    """Return the directory of the reports that later steps read. A re-execution shares it with the original run."""
    return StateDirectory(state_dir).steps / (context.run.root_run_id or context.run.run_id)


def _redact_log_record(redactor: Redactor, record: logging.LogRecord) -> bool:
    record.msg, record.args = redactor.redact_text(record.getMessage()), None
    return True
