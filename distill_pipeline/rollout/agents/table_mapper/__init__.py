"""The built-in agent for articles. It is plugged in as a user's would be: `build_agent` and `grade`."""

from distill_pipeline.rollout.agents.table_mapper.agent import build_agent, grade

__all__ = ["build_agent", "grade"]
