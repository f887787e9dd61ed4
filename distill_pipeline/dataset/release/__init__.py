"""From the curated table to an immutable dataset version, its card, its exports and the Hub."""
