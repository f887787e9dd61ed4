"""What is done and what is due, decided from outcomes.ndjson, the tasks and the code. Nothing here calls a model."""
