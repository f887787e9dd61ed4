import re
import socket
from pathlib import Path

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from distill_pipeline.core.storage import StateDirectory
from distill_pipeline.review import markup
from distill_pipeline_tests.support.pipeline import build_curated_table, make_chat, write_traces
from distill_pipeline_tests.support.review import serve_review_page
from distill_pipeline_tests.test_cli import cli

STORE = StateDirectory(Path(".distill"))


def test_server_reloads_files_and_accepts_only_authenticated_same_origin_reviews():
    with serve_review_page() as (base_url, login_url), requests.Session() as session:
        assert [requests.get(base_url, {"token": token}).status_code for token in (None, "", "é")] == [403] * 3
        assert session.get(login_url).url == f"{base_url}/"
        assert (base_url.startswith("http://127.0.0.1:"), session.get(base_url).status_code) == (True, 503)
        run_id = build_curated_table(sources=write_traces([make_chat("the question", "a")]))["run_id"][0]
        form = dict(
            re.findall(r'name="(id|content_id)" value="(\w+)"', session.get(f"{base_url}/run?id={run_id}").text)
        )

        def post_rejection(headers, **changes):
            data = form | {"decision": "rejected"} | changes
            return session.post(f"{base_url}/review", data, headers=headers, allow_redirects=False).status_code

        assert session.get(base_url, headers={"Host": "other.example"}).status_code == 403
        same_origin = {"Origin": base_url}
        refused_headers = [{}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}, same_origin | {"Cookie": "a=b"}]
        assert list(map(post_rejection, refused_headers)) == [403] * 4
        assert Path("config/distill-pipeline/cookie_secret").stat().st_mode & 0o077 == 0
        invalid_changes = [{"content_id": "0" * 48}, {"id": "nope"}, {"decision": "burn"}, {"note": "x" * 3000}]
        assert [post_rejection(same_origin, **change) for change in invalid_changes] == [409, 404, 400, 400]
        assert not STORE.verdicts.exists()
        paths = ["?sample=x", "?review=x", "?page=99&search=(", "task?id=x", "nothing", "versions", "tasks?page=0"]
        assert [session.get(f"{base_url}/{path}").status_code for path in paths] == [400, 400, 200, 404, 404, 200, 200]

        with STORE.lock():  # as in the middle of a materialization
            STORE.curation.unlink()
            assert post_rejection(same_origin) == 303
            assert "the question" in session.get(f"{base_url}/?review=rejected").text
        write_traces([make_chat("another", "text")])
        assert "the question" in session.get(f"{base_url}/run?id={run_id}").text


def test_port_in_use_reports_error():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "Choose another with --port" in cli("review", "--port", listener.getsockname()[1]).output


@pytest.mark.parametrize("language", ["", "python", "json"])
@given(
    text=st.lists(st.sampled_from(["<", ">", "&", '"', "'", "a", "amp", "\n", " ", "<b>", "#"])).map("".join),
    phrase=st.sampled_from(["", "<", "amp"]),
)
def test_render_code_preserves_and_escapes_text(language, text, phrase):
    content = re.sub(r'</?mark>|<span class="t-\w*">|</span>', "", markup.render_code(text, language, phrase))
    assert ("<" in content, markup.Markup(content).unescape().rstrip("\n")) == (False, text.rstrip("\n"))


@given(st.lists(st.sampled_from(["```", "```sql", "<code>", "</code>", "\n", " ", "a", "`"])).map("".join))
def test_split_code_blocks_drops_only_whitespace(text):
    blocks = markup.split_code_blocks(text)
    assert "".join("".join(block.opening + block.text + block.closing for block in blocks).split()) == "".join(
        text.split()
    )
