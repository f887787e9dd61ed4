"""From the trajectory store to a dataset version: `curation` selects the runs, and `release` writes them."""
