"""An article's tables, and which kind of name each column holds."""

from collections import Counter, defaultdict
from functools import cache, cached_property
from pathlib import Path

from distill_pipeline.core.tables import SHEET_SUFFIXES, Table, normalize_text, read_table_with_columns, read_tables
from distill_pipeline.errors import ConfigurationError, InputError
from distill_pipeline.tasks import Task

# Below this share of known names, a match is chance: many words are gene symbols too.
MIN_KNOWN_SHARE = 0.1

Vocabulary = dict[str, set[str]]  # category: folded names and ids


@cache
def load_vocabulary(path: Path) -> Vocabulary:
    table = read_table_with_columns(path, ["id", "name", "category"])
    ids, names, categories = (table.get_column(table.find_column(name) or 0) for name in ("id", "name", "category"))
    vocabulary: Vocabulary = defaultdict(set)
    for identifier, name, category in zip(ids, names, categories, strict=True):
        vocabulary[normalize_text(category).removeprefix("biolink:").rstrip(".")] |= {
            normalize_text(identifier),
            normalize_text(name),
        } - {""}
    return vocabulary


class ArticleTable:
    def __init__(self, file: str, table: Table, vocabulary: Vocabulary) -> None:
        self.file = file
        self.table = table
        self._vocabulary = vocabulary

    def resolve_cells(self, position: int, category: str) -> list[bool]:
        names = self._vocabulary.get(category, set())
        return [normalize_text(cell) in names for cell in self.table.get_column(position)]

    @cached_property
    def kinds(self) -> dict[int, tuple[str, float]]:
        """For each column that holds known names: their commonest category, and its share of the rows."""
        kinds = {}
        for position in range(len(self.table.columns)):
            cells = Counter(map(normalize_text, self.table.get_column(position)))
            counts = {
                kind: sum(cells[name] for name in names & cells.keys()) for kind, names in self._vocabulary.items()
            }
            kind = max(counts, key=counts.__getitem__, default="")
            if kind and (share := counts[kind] / len(self.table.rows)) >= MIN_KNOWN_SHARE:
                kinds[position] = (kind, share)
        return kinds


class Article:
    def __init__(self, task: Task) -> None:
        if not task.fields.get("vocabulary"):
            raise ConfigurationError("The table mapper needs the `vocabulary` setting.")
        vocabulary = load_vocabulary(Path(task["vocabulary"]))
        self.threshold = float(task["map_threshold"])
        self.min_rows = max(1, int(task.fields.get("min_rows", 1)))
        self.tables: list[ArticleTable] = []
        self.unreadable: list[str] = []
        for path in task.files():
            if path.suffix.lower() in SHEET_SUFFIXES:
                file = path.relative_to(task.folder).as_posix()
                try:
                    tables = [table for table in read_tables(path) if len(table.rows) >= self.min_rows]
                    self.tables += [ArticleTable(file, table, vocabulary) for table in tables]
                except InputError as error:
                    self.unreadable.append(str(error))
