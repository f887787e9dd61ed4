"""Read, search and review runs, in a browser or a terminal."""
