"""Settings of redaction."""

from distill_pipeline.core.settings.fields import SettingsGroup, setting


class RedactionSettings(SettingsGroup):
    redact: bool = setting(True, "Replace secrets in the dataset with placeholders. Logs are redacted in any case.")
    redact_emails: bool = setting(True, "Replace e-mail addresses too.")
