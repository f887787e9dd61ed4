"""Check a mapping against an article. Each refusal says what to change."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from distill_pipeline.core.tables import normalize_text
from distill_pipeline.rollout.agents.table_mapper.article import Article, ArticleTable

# predicate: the categories of its subject and its object
PREDICATES = {
    "treats": ("drug", "disease"),
    "targets": ("drug", "gene"),
    "associated_with": ("gene", "disease"),
    "interacts_with": ("gene", "gene"),
}


class InvalidMappingError(ValueError):
    def __init__(self, advice: str, coverage: float = 0.0) -> None:
        super().__init__(advice)
        self.coverage = coverage


def compute_coverage(article: Article, answer: Any) -> float:
    """Return the share of rows whose subject and object both resolve, or raise InvalidMappingError."""
    mapping = _parse_mapping(answer)
    candidate = _find_table(article, mapping["file"], mapping.get("sheet", ""))
    if not _has_columns(candidate, mapping) and (others := [t for t in article.tables if _has_columns(t, mapping)]):
        raise InvalidMappingError(
            f"Those columns are elsewhere. Use file {others[0].file!r}, sheet {others[0].table.sheet!r}."
        )
    subject, object_ = (_find_column(candidate, mapping[role]) for role in ("subject", "object"))
    if subject == object_:
        raise InvalidMappingError("subject and object must be two different columns.")
    kinds = (candidate.kinds[subject][0], candidate.kinds[object_][0])
    if PREDICATES.get(mapping["predicate"]) != kinds:
        raise InvalidMappingError(_suggest_predicate(mapping, kinds))
    pairs = zip(candidate.resolve_cells(subject, kinds[0]), candidate.resolve_cells(object_, kinds[1]), strict=True)
    coverage = sum(map(all, pairs)) / len(candidate.table.rows)
    if coverage < article.threshold:
        advice = f"Only {coverage:.0%} of the rows resolve, and {article.threshold:.0%} must. Try other columns."
        raise InvalidMappingError(advice, coverage)
    return coverage


def _parse_mapping(answer: Any) -> dict[str, str]:
    if isinstance(answer, str) and (braces := re.search(r"\{[^{}]*\}", answer)):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                answer = parse(braces[0])
    if not isinstance(answer, dict) or not {"file", "subject", "predicate", "object"} <= answer.keys():
        raise InvalidMappingError("Answer with a dict that has the keys file, sheet, subject, predicate and object.")
    return {key: "" if value is None else str(value) for key, value in answer.items()}


def _find_table(article: Article, file: str, sheet: str) -> ArticleTable:
    in_file = [candidate for candidate in article.tables if candidate.file == file]
    if not in_file:
        raise InvalidMappingError(
            f"There is no file {file!r}. Use {_format_alternatives(candidate.file for candidate in article.tables)}."
        )
    for candidate in in_file:
        if normalize_text(candidate.table.sheet) == normalize_text(sheet) or (len(in_file) == 1 and not sheet):
            return candidate
    sheets = _format_alternatives(candidate.table.sheet for candidate in in_file)
    raise InvalidMappingError(f"{file} has no sheet {sheet!r}. Use sheet {sheets}.")


def _has_columns(candidate: ArticleTable, mapping: dict[str, str]) -> bool:
    return all(candidate.table.find_column(mapping[role]) is not None for role in ("subject", "object"))


def _find_column(candidate: ArticleTable, name: str) -> int:
    position = candidate.table.find_column(name)
    if position is not None and position in candidate.kinds:
        return position
    problem = f"There is no column {name!r}" if position is None else f"The column {name!r} holds no known names"
    if len(candidate.kinds) < 2:
        raise InvalidMappingError(
            f"{problem}, and {candidate.file} has no two columns of known names. Try another table."
        )
    raise InvalidMappingError(
        f"{problem}. Use {_format_alternatives(candidate.table.columns[index] for index in candidate.kinds)}."
    )


def _suggest_predicate(mapping: dict[str, str], kinds: tuple[str, str]) -> str:
    subject, object_ = mapping["subject"], mapping["object"]
    facts = f"{subject!r} is a {kinds[0]} and {object_!r} is a {kinds[1]}"
    for predicate, expected_kinds in PREDICATES.items():
        if expected_kinds == kinds:
            return f"{facts}. Use predicate {predicate!r}."
        if expected_kinds == kinds[::-1]:
            return f"{facts}. Use subject {object_!r}, predicate {predicate!r}, object {subject!r}."
    return f"{facts}, and no predicate links those. Try other columns."


def _format_alternatives(names: Any) -> str:
    return " or ".join(map(repr, list(dict.fromkeys(names))[:8]))
