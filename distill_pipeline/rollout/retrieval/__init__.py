"""`retrieved_example_count`: choose the solved runs of similar tasks that an attempt's teacher is shown."""
