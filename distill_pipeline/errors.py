"""Exception types. Callers catch by type, and never match on the text of a message."""


class PipelineError(Exception):
    """An error that the user can correct. Front ends print its message without a traceback."""


class ConfigurationError(PipelineError):
    """A setting, an argument or the agent file is invalid, or an optional extra is not installed."""


class InputError(PipelineError):
    """A tasks file, a source or another input file cannot be read."""


class StateError(PipelineError):
    """The state directory is corrupt, full, incomplete or of a newer format version."""


class RunError(PipelineError):
    """A materialization failed at run time, such as on a provider outage or a blocked release."""


class ExpectedToolError(Exception):
    """Raised by a tool for a refusal that is a normal answer. The model receives the message, and the step is valid."""


class InvalidToolCallError(Exception):
    """Raised by a tool for the model's own mistake. The step fails, and a wrong answer after it is a negative."""


class SkipTask(Exception):
    """Raised by `build_agent` to skip a task without a model call. The task's status becomes SKIPPED."""
