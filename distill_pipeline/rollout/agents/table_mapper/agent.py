"""The mapper's tools and prompts. They are short, because the default teacher is a small model on a CPU."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from smolagents import EMPTY_PROMPT_TEMPLATES, CodeAgent, Model, Tool

from distill_pipeline.errors import SkipTask
from distill_pipeline.rollout.agents.table_mapper.article import Article, ArticleTable
from distill_pipeline.rollout.agents.table_mapper.mapping import InvalidMappingError, compute_coverage
from distill_pipeline.tasks import Task

MAX_TABLES_SHOWN = 4
MAX_COLUMNS_SHOWN = 5

PROMPTS = EMPTY_PROMPT_TEMPLATES | {
    "system_prompt": (Path(__file__).parent / "system_prompt.txt").read_text(),
    "final_answer": {
        "pre_messages": "You map a table to a relation between two of its columns.",
        "post_messages": "Give your best mapping as one JSON object, and nothing else.",
    },
}


class ArticleTool(Tool):
    output_type = "string"

    def __init__(self, article: Article) -> None:
        super().__init__()
        self.article = article


class InspectTables(ArticleTool):
    name = "inspect_tables"
    description = "Lists the tables and the kind of each column."
    inputs: dict[str, Any] = {}  # noqa: RUF012

    def forward(self) -> str:
        def get_second_best_share(candidate: ArticleTable) -> float:
            shares = sorted((share for _, share in candidate.kinds.values()), reverse=True)
            return shares[1] if len(shares) > 1 else 0

        tables = sorted(self.article.tables, key=get_second_best_share, reverse=True)
        # A table without two columns of names cannot be mapped, and it lures small models into mixing tables.
        shown = [candidate for candidate in tables if get_second_best_share(candidate)] or tables
        lines = [_describe_table(candidate) for candidate in shown[:MAX_TABLES_SHOWN]]
        hidden = len(tables) - len(lines)
        return "\n".join(lines) + (f"\n({hidden} more with fewer known names)" if hidden else "")


class TryMapping(ArticleTool):
    name = "try_mapping"
    description = "Tests a mapping."
    inputs = {"mapping": {"type": "any", "description": "file, sheet, subject, predicate and object"}}  # noqa: RUF012

    def forward(self, mapping: Any) -> str:
        return _grade_mapping(self.article, mapping)["feedback"]


def build_agent(model: Model, task: Task) -> CodeAgent:
    article = _load_article(msgspec.json.encode(task))
    if not article.tables:
        size = f" of {article.min_rows} rows or more" if article.min_rows > 1 else ""
        raise SkipTask(" ".join([f"The article has no readable CSV, TSV or Excel table{size}.", *article.unreadable]))

    def mapping(answer: Any, *_: Any, **__: Any) -> bool:
        compute_coverage(article, answer)  # its error goes back to the model, which can then try again
        return True

    return CodeAgent(
        tools=[InspectTables(article), TryMapping(article)],
        model=model,
        prompt_templates=PROMPTS,
        final_answer_checks=[mapping],
        max_steps=4,
        executor_kwargs={"timeout_seconds": None},
    )


def grade(task: Task, answer: Any) -> dict[str, Any]:
    return _grade_mapping(_load_article(msgspec.json.encode(task)), answer)


@lru_cache(maxsize=1)
def _load_article(task_json: bytes) -> Article:
    """Return the tables, which the agent and the grader of one attempt share."""
    return Article(msgspec.json.decode(task_json, type=Task))


def _grade_mapping(article: Article, answer: Any) -> dict[str, Any]:
    try:
        coverage = compute_coverage(article, answer)
    except InvalidMappingError as error:
        return {"passed": False, "score": error.coverage, "feedback": str(error)}
    return {"passed": True, "score": coverage, "feedback": f"The mapping fits and {coverage:.0%} of the rows resolve."}


def _describe_table(candidate: ArticleTable) -> str:
    def quote(text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    best = sorted(candidate.kinds, key=lambda index: -candidate.kinds[index][1])[:MAX_COLUMNS_SHOWN]
    columns = [
        f"{quote(candidate.table.columns[index])} is a {kind}" + (f" in {share:.0%} of the rows" if share < 0.5 else "")
        for index, (kind, share) in candidate.kinds.items()
        if index in best
    ]
    return (
        f"file {quote(candidate.file)}, sheet {quote(candidate.table.sheet)}: {', '.join(columns) or 'no known names'}"
    )
