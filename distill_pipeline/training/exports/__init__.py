"""The output formats of `export`. Each converts a published row to the lines that one kind of trainer reads."""
