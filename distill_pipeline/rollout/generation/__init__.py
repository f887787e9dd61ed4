"""Have the teacher write tasks, and verify the answers to them without an expected answer."""
