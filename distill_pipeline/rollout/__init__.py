"""Take tasks through an agent and a grader.

`planning` decides which jobs are pending. The `supervisor` holds the API key and makes every model call. Agents and
graders run in `workers`, processes that can be killed and never receive the key. `batch` connects these.
"""
