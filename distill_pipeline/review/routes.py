"""The routes of the review page. Each view has a URL, and only POST /review changes state."""

import random
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args
from urllib.parse import parse_qsl

import polars as pl
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from distill_pipeline.core.human_reviews import ReviewDecision
from distill_pipeline.errors import ConfigurationError, PipelineError
from distill_pipeline.review.costs import compute_cost
from distill_pipeline.review.errors import NotFoundError, TableNotReadyError
from distill_pipeline.review.filters import RANGE_COLUMNS, list_filter_options
from distill_pipeline.review.images import build_image_response
from distill_pipeline.review.mix import MAX_BARS, MAX_BARS_OF_SINGLE_CHART, MixCalculator
from distill_pipeline.review.project import ReviewProject, RunTable
from distill_pipeline.review.query import RunQuery, count_by_reason, find_candidates, parse_query, select_runs
from distill_pipeline.review.remote_sync import RemoteSync
from distill_pipeline.review.reviews import record_reviews, revert_review
from distill_pipeline.review.run_details import load_run_details
from distill_pipeline.review.run_store import get_content_id
from distill_pipeline.review.search import RunPreview, SearchIndex
from distill_pipeline.review.tasks import TaskCatalog
from distill_pipeline.review.templating import create_template_environment
from distill_pipeline.review.versions import read_version_history, select_started_between

ROWS_PER_PAGE = 50
DEFAULT_SAMPLE_SIZE = 20
MAX_LISTED_CHILDREN = 5
MAX_FORM_BYTES = 64 << 10
_ERROR_STATUS_CODES: dict[type, int] = {NotFoundError: 404, TableNotReadyError: 503}


class ReviewRoutes:
    def __init__(self, project: ReviewProject, remote_sync: RemoteSync) -> None:
        self._remote_sync = remote_sync
        self._project, self._tasks, self._index = project, TaskCatalog(project), SearchIndex(project)
        self._is_index_ready = threading.Event()
        self._templates = create_template_environment(project.redactor)
        routes = [
            Route("/", self.list_runs),
            Route("/sample", self.draw_sample),
            Route("/run", self.show_run),
            Route("/image", self.show_image),
            Route("/review", self.submit_review, methods=["POST"]),
            Route("/mix", self.show_mix),
            Route("/tasks", self.list_tasks),
            Route("/task", self.show_task),
            Route("/versions", self.list_versions),
            Mount("/static", StaticFiles(directory=Path(__file__).parent / "static")),
        ]
        handlers: dict[Any, Any] = dict.fromkeys([PipelineError, OSError, HTTPException], self.show_error)
        self.app = Starlette(routes=routes, exception_handlers=handlers)

    def maintain_search_index(self) -> None:
        """Update the search index whenever the curated table changes. Never returns."""
        indexed_version = None
        while True:
            with suppress(PipelineError, OSError):  # the views report the error, or the count of unindexed runs
                table = self._project.get_table()
                if table.summary.data_version != indexed_version or not self._index.is_on_disk:
                    self._is_index_ready.clear()
                    self._tasks.get_configured_tasks()
                    self._index.update(table, lambda _: None)
                    indexed_version = table.summary.data_version
            self._is_index_ready.set()
            time.sleep(0.5)

    def list_runs(self, request: Request) -> Response:
        table, query = self._parse_request(request)
        phrase, search_coverage = query.search.strip(), self._wait_for_index(table, query)
        candidates = find_candidates(table, query, self._index)
        runs = select_runs(candidates, query)
        page_runs, pagination = _paginate(runs, request)
        return self._render_page(
            "runs",
            request,
            table,
            query=query,
            filter_options=list_filter_options(table),
            funnel=count_by_reason(candidates),
            run_count=runs.height,
            reviewed_count=runs["review"].count(),
            rows=self._add_previews(table, page_runs, phrase),
            pagination=pagination,
            search_coverage=search_coverage,
            default_sample_size=DEFAULT_SAMPLE_SIZE,
        )

    def draw_sample(self, request: Request) -> Response:
        table, query = self._parse_request(request)
        query = query.replace(
            sample=query.sample or DEFAULT_SAMPLE_SIZE,
            seed=random.randrange(1, 10_000),
            sort="",
            review_count=len(table.reviews) if query.review else None,
        )
        return RedirectResponse(query.to_url(), 303)

    def show_run(self, request: Request) -> Response:
        table, query = self._parse_request(request)
        run = table.get_run(request.query_params.get("id", ""))
        run_ids = select_runs(find_candidates(table, query, self._index, run["run_id"]), query)["run_id"]
        index, children = run_ids.index_of(run["run_id"]), table.runs.filter(parent_run_id=run["run_id"])
        return self._render_page(
            "run",
            request,
            table,
            query=query,
            run=run,
            details=load_run_details(self._project, self._tasks, table, run),
            index=index,
            run_count=len(run_ids),
            previous_id=run_ids[index - 1] if index else None,
            next_id=run_ids[index + 1] if index is not None and index + 1 < len(run_ids) else None,
            list_page=(index or 0) // ROWS_PER_PAGE + 1,
            attempt_count=(table.runs["task_id"] == run["task_id"]).sum(),
            duplicate_ids=table.runs.filter(duplicate_of=run["run_id"])["run_id"].to_list(),
            parents=self._add_previews(table, table.runs.filter(run_id=run["parent_run_id"] or ""), ""),
            children=self._add_previews(table, children.reverse().head(MAX_LISTED_CHILDREN), ""),
            child_count=children.height,
            shows_all_turns="whole" in request.query_params,
        )

    def show_image(self, request: Request) -> Response:
        return build_image_response(self._project.state_directory, request.query_params.get("id", ""))

    async def submit_review(self, request: Request) -> Response:
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > MAX_FORM_BYTES:
                raise HTTPException(413, "This note is too long.")
        response = await run_in_threadpool(self._apply_review, request, dict(parse_qsl(body.decode(errors="replace"))))
        self._remote_sync.request_sync()
        return response

    def _apply_review(self, request: Request, form: dict[str, str]) -> Response:
        table, query = self._parse_request(request)
        run = table.get_run(form.get("id", ""))
        if form.get("content_id") != get_content_id(run):
            raise HTTPException(409, "This run has changed since you opened it. Go back, reload it and judge it again.")
        if "revert_to" in form:
            revert_review(self._project, table, run, _parse_count(form["revert_to"]))
            return RedirectResponse(query.to_url("/run", id=run["run_id"]), 303)
        decision: Any = form.get("decision")
        if decision not in get_args(ReviewDecision):
            raise ConfigurationError(f"decision must be one of: {', '.join(get_args(ReviewDecision))}.")
        record_reviews(self._project, [run], decision, form.get("note", ""))
        next_id = run["run_id"] if decision == "undone" else form.get("next_id")
        toast = {"reviewed": run["run_id"], "revert_to": len(table.reviews)}
        return RedirectResponse(query.to_url("/run" if next_id else "/", id=next_id, **toast), 303)

    def show_mix(self, request: Request) -> Response:
        table, query = self._parse_request(request)
        query = RunQuery(search=query.search, filters=query.filters, review=query.review)
        search_coverage = self._wait_for_index(table, query)
        mix, group_by = MixCalculator(table, query, self._index), request.query_params.get("by", "")
        chart_filters, totals = mix.list_chart_filters(), mix.compute_totals()
        if group_by:
            charts, count_charts = [mix.compute_group_chart(group_by, MAX_BARS_OF_SINGLE_CHART)], {}
        else:
            charts = [mix.compute_group_chart(name, MAX_BARS) for name, is_shown in chart_filters.items() if is_shown]
            count_charts = {name: mix.compute_histogram(name) for name in RANGE_COLUMNS}
            count_charts["uncalled"] = mix.find_uncalled_tools()
        return self._render_page(
            "mix",
            request,
            table,
            query=query,
            group_by=group_by,
            totals=totals,
            search_coverage=search_coverage,
            has_cost=table.runs["is_own"].any(),
            charts=charts,
            count_charts=count_charts,
            other_filters=[name for name, is_shown in chart_filters.items() if not is_shown],
            max_bars=MAX_BARS_OF_SINGLE_CHART,
        )

    def list_tasks(self, request: Request) -> Response:
        table, phrase = self._project.get_table(), request.query_params.get("search", "").strip()
        tasks = self._tasks.search_tasks(self._tasks.get_overview(table), phrase)
        groups = {
            "": tasks,
            "kept": tasks.filter(pl.col("kept_count") > 0),
            "unkept": tasks.filter(pl.col("kept_count") == 0, pl.col("attempt_count") > 0),
            "untried": tasks.filter(pl.col("attempt_count") == 0),
        }
        group = request.query_params.get("show", "")
        page_tasks, pagination = _paginate(groups.get(group, tasks), request)
        counts = {name: members.height for name, members in groups.items()}
        rows = self._tasks.describe_tasks(page_tasks)
        # An imported task has no prompt but that in its runs.
        is_imported = pl.col("task_id").is_in([row["task_id"] for row in rows if not row["title"]])
        runs = self._add_previews(table, table.runs.filter(is_imported).unique("task_id"), "")
        titles = {run["task_id"]: run["preview"].title for run in runs}
        rows = [row | {"title": row["title"] or titles.get(row["task_id"], "")} for row in rows]
        return self._render_page(
            "tasks", request, table, rows=rows, pagination=pagination, counts=counts, group=group, phrase=phrase
        )

    def show_task(self, request: Request) -> Response:
        table = self._project.get_table()
        task = self._tasks.get_task(table, request.query_params.get("id", ""))
        page_runs, pagination = _paginate(task.runs, request)
        rows = self._add_previews(table, page_runs, "")
        if rows and not task.prompt:  # an imported task
            task.prompt = load_run_details(self._project, self._tasks, table, rows[0]).conversation.task
        return self._render_page(
            "task",
            request,
            table,
            task=task,
            rows=rows,
            pagination=pagination,
            query=RunQuery(filters={"task": task.id}),
        )

    def list_versions(self, request: Request) -> Response:
        table = self._project.get_table()
        history = read_version_history(self._project.state_directory, table.runs, self._project.redactor)
        unreleased = compute_cost(select_started_between(table.runs, history[0].manifest.created if history else ""))
        total = compute_cost(table.runs)
        return self._render_page("versions", request, table, history=history, unreleased=unreleased, total=total)

    def show_error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            status, message = error.status_code, error.detail
        else:
            status, message = _ERROR_STATUS_CODES.get(type(error), 400), str(error)
        html = self._templates.get_template("error.html").render(message=message, status=status, request=request)
        return HTMLResponse(html, status)

    def _parse_request(self, request: Request) -> tuple[RunTable, RunQuery]:
        table, query = self._project.get_table(), parse_query(request.query_params)
        if query.sample and query.review and query.review_count is None:
            query = query.replace(review_count=len(table.reviews))
        return table, query

    def _wait_for_index(self, table: RunTable, query: RunQuery) -> dict[str, int | bool]:
        """Wait up to a second for the index if `query` searches, and return how many runs it lacks."""
        if not query.search.strip():
            return {"unindexed_count": 0}
        is_index_ready = self._is_index_ready.wait(1)
        return {"unindexed_count": self._index.find_unindexed_runs(table).height, "is_index_ready": is_index_ready}

    def _add_previews(self, table: RunTable, runs: pl.DataFrame, phrase: str) -> list[dict[str, Any]]:
        previews = self._index.get_previews(table, runs, phrase)
        return [row | {"preview": previews.get(row["text_key"], RunPreview())} for row in runs.to_dicts()]

    def _render_page(self, name: str, request: Request, table: RunTable, **context: Any) -> Response:
        reviewed = table.runs.filter(run_id=request.query_params.get("reviewed", ""))
        context["reviewed_run"] = next(reviewed.iter_rows(named=True), None)
        context["sync_error"] = self._remote_sync.last_error
        html = self._templates.get_template(f"{name}.html").render(request=request, table=table, **context)
        return HTMLResponse(html, headers={"Cache-Control": "no-store"})


def _parse_count(parameter: str) -> int:
    return int(parameter[:9]) if parameter.isdecimal() else 0


def _paginate(rows: pl.DataFrame, request: Request) -> tuple[pl.DataFrame, dict[str, int]]:
    """Return the `rows` of the requested page, and the page's number with the page count."""
    page_count = max(1, -(-rows.height // ROWS_PER_PAGE))
    page = min(max(_parse_count(request.query_params.get("page", "")), 1), page_count)
    return rows.slice((page - 1) * ROWS_PER_PAGE, ROWS_PER_PAGE), {"page": page, "page_count": page_count}
