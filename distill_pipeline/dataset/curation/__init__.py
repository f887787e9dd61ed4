"""From the trajectory store to the curated table: every run, kept or with its reject reason."""
