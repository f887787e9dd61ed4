"""A Hugging Face model in this process. Needs the `local` extra."""
