"""The optional rules that need a run's whole text. Each run is measured once, and the result is cached."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from rensa import RMinHash
from xxhash import xxh3_64_intdigest

from distill_pipeline.core.identity import compute_code_version
from distill_pipeline.core.images.references import find_image_ids
from distill_pipeline.core.messages.rendering import (
    Turn,
    clear_failures,
    remove_reasoning,
    to_turns,
    truncate_after_last_reply,
)
from distill_pipeline.core.messages.token_counts import count_tokens
from distill_pipeline.core.messages.trajectory import Trajectory
from distill_pipeline.core.parallel import map_in_processes
from distill_pipeline.core.parquet import scan_table, write_table
from distill_pipeline.core.redaction import Redactor
from distill_pipeline.core.redaction.runs import redact_runs
from distill_pipeline.core.storage import LogFunction, StateDirectory
from distill_pipeline.core.tables import read_tables
from distill_pipeline.core.text import compute_digest, compute_file_digest, read_text
from distill_pipeline.errors import InputError
from distill_pipeline.ingest.store import TrajectoryStore
from distill_pipeline.ingest.summary import CONTENT_HASHES

RUNS_PER_JOB = 500
# The raw bytes that take as long to read as one run, or one prefix, takes to measure.
RUN_BYTES, PREFIX_BYTES = 1 << 17, 1 << 15
PERMUTATIONS, SHINGLE_WORDS = 128, 5
# A run is contaminated by this many words in a row from an evaluation item, or by the whole of a shorter one.
QUOTE_WORDS, MIN_QUOTE_WORDS = 13, 3
_QUESTION_COLUMNS = ("prompt", "question", "problem", "instruction", "input", "query", "text")

MeasureFunction = Callable[[list[list[Turn]]], list[Any]]
JobFunction = Callable[[Path, bool, pl.DataFrame], list[Any]]  # takes the store's directory, keeps_reasoning and runs


@dataclass
class RunMeasurer:
    state_directory: StateDirectory
    keeps_reasoning: bool
    redactor: Redactor | None
    log: LogFunction

    def find_contaminated(self, runs: pl.DataFrame, file: Path) -> pl.Expr:
        if not file.is_file():
            raise InputError(f"decontaminate: {file} is not a file.")
        content = compute_file_digest(file)
        _read_quotes(file.absolute(), content)  # a bad file is reported even with no run to check
        return self._measure(runs, "quotes", content, partial(_find_quotes, file.absolute(), content), pl.Boolean)

    def count_tokens(self, runs: pl.DataFrame, tokenizer: str | None) -> pl.Expr:
        options = [tokenizer, self.redactor and self.redactor.emails]
        return self._measure(runs, "tokens", options, partial(_count_tokens, tokenizer, self.redactor), pl.Int64)

    def compute_signatures(self, runs: pl.DataFrame) -> pl.Expr:
        return self._measure(runs, "minhash", PERMUTATIONS, _compute_signatures, pl.Binary)

    def count_redacted_turns(self, runs: pl.DataFrame, counts_failed_steps: bool) -> pl.Expr:
        """Count the targets that redaction masks. Only the prefixes that can have one are loaded and redacted."""
        candidates = runs.filter(pl.col("sensitive_prefix_length") > 0)
        if not self.redactor or candidates.is_empty():
            return pl.lit(0, pl.Int64)
        work = partial(_count_redacted_turns, self.redactor, counts_failed_steps)
        options = [self.redactor.version, counts_failed_steps]
        return self._compute(candidates, "redacted", options, work, pl.Int64, PREFIX_BYTES).fill_null(0)

    def _measure(self, runs: pl.DataFrame, name: str, options: Any, measure: MeasureFunction, dtype: Any) -> pl.Expr:
        return self._compute(runs, name, options, partial(_measure_runs, measure), dtype, RUN_BYTES)

    def _compute(
        self, runs: pl.DataFrame, name: str, options: Any, job: JobFunction, dtype: Any, bytes_per_run: int
    ) -> pl.Expr:
        """Return an expression for the cached results of `job`. It is null for all but `runs` and their duplicates."""
        directory, key = self.state_directory.cache, pl.format("{} {} {}", *CONTENT_HASHES).alias("key")
        path = directory / f"{name}-{compute_digest([compute_code_version(), self.keeps_reasoning, options])}.parquet"
        known = scan_table(path).collect() if path.exists() else pl.DataFrame(schema={"key": pl.String, "value": dtype})
        locations = runs.filter(pl.col("turns") > 0).select(key, "pack", "record", "sensitive_prefix_length")
        pending = locations.unique("key").join(known, "key", "anti")
        if pending.height:
            pending = pending.sort("pack", "record")
            work = partial(job, self.state_directory.trajectories.absolute(), self.keeps_reasoning)
            results = map_in_processes(
                work,
                list(pending.iter_slices(RUNS_PER_JOB)),
                f"Measuring {name}",
                self.log,
                pending.height * bytes_per_run,
            )
            values = [value for result in results for value in result]
            known = pl.concat([known, pending.select("key", value=pl.Series(values, dtype=dtype))])
            for stale in directory.glob(f"{name}-*.parquet"):
                stale.unlink()
            write_table(path, known)
        return key.replace_strict(known["key"], known["value"], default=None, return_dtype=dtype)


def _measure_runs(measure: MeasureFunction, directory: Path, keeps_reasoning: bool, runs: pl.DataFrame) -> list[Any]:
    store = TrajectoryStore(directory)
    loaded = (store.load_trajectory(pack, record, calls=False) for pack, record in runs.select("pack", "record").rows())
    published = loaded if keeps_reasoning else map(remove_reasoning, loaded)
    return measure([to_turns(truncate_after_last_reply(run.messages), run.tools) for run in published])


def _count_redacted_turns(
    redactor: Redactor, counts_failed_steps: bool, directory: Path, keeps_reasoning: bool, runs: pl.DataFrame
) -> list[int]:
    def count_targets(run: Trajectory) -> int:
        return sum(message.is_target for conversation in run.conversations for message in conversation.messages)

    store, batch, counts = TrajectoryStore(directory), redactor.create_batch(), []
    for pack, record, prefix_length in runs.select("pack", "record", "sensitive_prefix_length").rows():
        prefix = store.load_trajectory(pack, record, calls=False, max_messages=prefix_length)
        prefix = clear_failures(prefix) if counts_failed_steps else prefix
        (redacted,) = redact_runs(batch, [prefix if keeps_reasoning else remove_reasoning(prefix)])
        counts.append(count_targets(prefix) - count_targets(redacted))
    return counts


def _count_tokens(tokenizer: str | None, redactor: Redactor | None, conversations: list[list[Turn]]) -> list[int]:
    return [
        count_tokens(turns, tokenizer)[0] for turns in (redactor.redact(conversations) if redactor else conversations)
    ]


def _extract_words(conversations: list[list[Turn]]) -> pl.Series:
    # Without the system prompt, which all runs share and which would make them all alike.
    texts = ["\n".join(turn["content"] for turn in turns if turn["role"] != "system") for turns in conversations]
    return _normalize_words(pl.Series(texts, dtype=pl.String))


def _normalize_words(texts: pl.Series) -> pl.Series:
    """Return lower-case words separated by spaces. Scripts that have no spaces count each character as a word."""
    spaced = texts.str.to_lowercase().str.replace_all(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]", " $0 ")
    return spaced.str.replace_all(r"\W{2,}|[^\w ]", " ").str.strip_chars()


def _compute_signatures(conversations: list[list[Turn]]) -> list[bytes]:
    signatures = []
    for turns, text in zip(conversations, _extract_words(conversations), strict=True):
        words = text.split(" ")
        # Signatures with different seeds agree nowhere, so only runs with the same images can be near duplicates.
        image_ids = "".join(sorted({image_id for turn in turns for image_id in find_image_ids(turn["content"])}))
        minhash = RMinHash(PERMUTATIONS, xxh3_64_intdigest(image_ids.encode()) if image_ids else 0)
        minhash.update(
            list(map(" ".join, zip(*(words[index:] for index in range(SHINGLE_WORDS)), strict=False))) or [text]
        )
        signatures.append(np.array(minhash.digest(), np.uint32).tobytes())
    return signatures


def find_near_duplicates(signatures: pl.Series, threshold: float) -> list[int | None]:
    """Return for each signature the index of an earlier, kept one whose similarity reaches `threshold`, or None."""
    band_bytes = 4 * (8 if threshold >= 0.85 else 4 if threshold >= 0.6 else 2)
    buckets: dict[int, list[bytes]] = defaultdict(list)
    positions: dict[bytes, int] = {}
    originals: list[int | None] = []
    for position, signature in enumerate(signatures):
        keys = [
            hash((index, signature[index : index + band_bytes]))
            for index in range(0, len(signature or b""), band_bytes)
        ]
        # Only the latest of a crowded bucket, or runs that share a template would cost each other's time.
        candidates = list(
            dict.fromkeys(candidate for key in keys if key in buckets for candidate in buckets[key][-16:])
        )
        original = None
        if candidates:
            others = np.frombuffer(b"".join(candidates), np.uint32).reshape(-1, PERMUTATIONS)
            shares = (others == np.frombuffer(signature, np.uint32)).mean(axis=1)
            original = positions[candidates[shares.argmax()]] if shares.max() >= threshold else None
        originals.append(original)
        for key in keys if original is None else []:
            buckets[key].append(signature)
            positions[signature] = position
    return originals


def _find_quotes(file: Path, content: str, conversations: list[list[Turn]]) -> list[bool]:
    lengths, quotes = _read_quotes(file, content)

    def is_quoting(words: list[str]) -> bool:
        starts = zip(*(words[index:] for index in range(MIN_QUOTE_WORDS)), strict=False)
        return any(
            " ".join(words[index : index + length]) in quotes
            for index, known in enumerate(map(lengths.get, starts))
            if known
            for length in known
        )

    return [is_quoting(text.split(" ")) for text in _extract_words(conversations)]


@lru_cache(maxsize=1)
def _read_quotes(file: Path, content: str) -> tuple[dict[tuple[str, ...], set[int]], set[str]]:
    """Return the phrases of an evaluation file, and their lengths by their first words. `content` keys the cache."""
    items: list[str] = []
    if file.suffix.lower() == ".txt":
        items = read_text(file).splitlines()
    else:
        for table in read_tables(file):
            named = [index for name in _QUESTION_COLUMNS if (index := table.find_column(name)) is not None]
            items += [cell for index in named or range(len(table.columns)) for cell in table.get_column(index)]
    lengths: dict[tuple[str, ...], set[int]] = {}
    quotes = set()
    for words in (text.split() for text in _normalize_words(pl.Series(items, dtype=pl.String))):
        length = min(len(words), QUOTE_WORDS)
        for index in range(len(words) - length + 1 if length >= MIN_QUOTE_WORDS else 0):
            lengths.setdefault(tuple(words[index : index + MIN_QUOTE_WORDS]), set()).add(length)
            quotes.add(" ".join(words[index : index + length]))
    if not quotes:
        raise InputError(f"decontaminate: {file} has no item of {MIN_QUOTE_WORDS} words or more.")
    return lengths, quotes
