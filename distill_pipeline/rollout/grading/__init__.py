"""Decide whether an answer is good: graders, the judge and the revision."""
