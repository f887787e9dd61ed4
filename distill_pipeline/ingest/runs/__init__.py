"""From the index's rows to one row per run, with the grade that its source gives it."""
