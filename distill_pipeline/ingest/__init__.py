"""From raw files to the trajectory store. Each file is parsed once, and no later stage depends on its format.

`index` finds what is new, `scanner` parses it with `formats` and writes the `store`, and `runs` builds one row per run.
"""
