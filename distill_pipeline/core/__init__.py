"""What every stage shares: messages, settings, redaction, stored hashes and the state directory."""
