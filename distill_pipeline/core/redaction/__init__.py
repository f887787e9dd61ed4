"""Find secrets and replace them with placeholders."""

from distill_pipeline.core.redaction.redactor import Redactor

__all__ = ["Redactor"]
