"""Images in other tools' logs, from the file to the `vision` config and its exports."""

import base64
import io
import json
import shutil
from pathlib import Path

import PIL.Image
import pytest
import requests

from distill_pipeline.core.identity import compute_image_hash
from distill_pipeline.core.images.limits import MAX_IMAGE_BYTES
from distill_pipeline.dataset.curation import images as image_rules
from distill_pipeline.errors import RunError
from distill_pipeline_tests.support.images import (
    WITH_VISION,
    decode_pixels,
    make_image,
    make_image_chat,
    make_image_part,
    read_vision_pixels,
    to_base64,
    to_data_url,
)
from distill_pipeline_tests.support.pipeline import (
    ALL_FORMATS,
    build_curated_table,
    get_reject_reasons,
    load_hf_dataset,
    make_chat,
    make_tool_call,
    read_dataset_rows,
    read_lines,
    release_dataset,
    write_lines,
    write_traces,
)
from distill_pipeline_tests.support.review import serve_review_page
from distill_pipeline_tests.test_cli import cli

CAT, DOG = make_image(1), make_image(2)
LOGS = [{"path": "logs", "all_good": True, "keep_deleted": True}]


def list_stored_images():
    return sorted(path.name for path in Path(".distill").glob("*/images/*"))


def make_file_chat(name):
    return make_chat([{"type": "image", "source": {"media_type": "image/png", "path": name}}], f"It is {name!r}.")


def make_screenshot_trace():
    """Its first step fails, and the result of each step has a screenshot."""
    messages = [{"role": "user", "content": "Find the <image> tag."}]
    for index, (data, text) in enumerate([(CAT, "Error: no such page"), (DOG, "Opened.")]):
        messages.append({"role": "assistant", "tool_calls": [make_tool_call(index, "open", {"page": index})]})
        content = [make_image_part(data), {"type": "text", "text": text}]
        messages.append({"role": "tool", "tool_call_id": str(index), "content": content})
    return {"messages": [*messages, {"role": "assistant", "content": "Found it."}]}


def test_every_block_shape_gives_the_same_image_which_is_stored_once():
    text, url = to_base64(CAT), to_data_url(CAT)
    Path("cat.png").write_bytes(CAT)
    blocks = [
        {"type": "image_url", "image_url": url},
        {"type": "input_image", "image_url": url, "detail": "high"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": text}},
        {"type": "image", "data": base64.encodebytes(CAT).decode(), "mimeType": "image/png"},
        {"type": "image", "base64": text, "mime_type": "image/png"},
        {"type": "image", "image": url},
        {"type": "file", "mediaType": "image/png", "data": text},
        {"type": "blob", "modality": "image", "content": text},
        {"inlineData": {"mimeType": "image/png", "data": text}},
        {"image": {"format": "png", "source": {"bytes": text}}},
        {"kind": "binary", "media_type": "image/png", "data": base64.urlsafe_b64encode(CAT).decode()},
        {"type": "image_url", "image_url": {"url": Path("cat.png").absolute().as_uri()}},
    ]
    traces = [make_chat([block], f"Shape {index}.") for index, block in enumerate(blocks)]
    traces += [
        make_chat("<image>Who?", "LLaVA.", image="cat.png"),
        make_chat([{"type": "image", "text": None}], "TRL.", images=[{"bytes": text, "path": "other.png"}]),
    ]
    release_dataset(sources=write_traces(traces), formats=WITH_VISION)
    assert read_vision_pixels() == [[decode_pixels(CAT)]] * len(traces)
    assert list_stored_images() == [compute_image_hash(CAT)]
    assert [path.stat().st_mode & 0o077 for path in Path(".distill/imported/images").rglob("")] == [0]
    assert next(Path(".distill/imported/images").iterdir()).stat().st_mode & 0o077 == 0


def test_images_in_claude_code_atif_and_computer_use_logs():
    Path("logs/images").mkdir(parents=True)
    Path("logs/images/step.png").write_bytes(DOG)
    cat, dog = (
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": to_base64(data)}}
        for data in (CAT, DOG)
    )
    turns = [
        ("user", [{"type": "text", "text": "Fix [Image #1]"}, cat]),
        ("assistant", [{"type": "tool_use", "id": "1", "name": "Read", "input": {"file_path": "dog.png"}}]),
        ("user", [{"type": "tool_result", "tool_use_id": "1", "content": [dog]}]),
        ("assistant", [{"type": "text", "text": "Fixed."}]),
    ]
    lines = [
        {"type": role, "sessionId": "s", "uuid": f"u{index}", "parentUuid": f"u{index - 1}" if index else None}
        | {"message": {"id": f"m{index}", "role": role, "content": content, "stop_reason": "end_turn"}}
        for index, (role, content) in enumerate(turns)
    ]
    write_lines("logs/1-claude.jsonl", lines)
    file_part = {"type": "image", "source": {"media_type": "image/png", "path": "images/step.png"}}
    steps = [{"source": "user", "message": [file_part]}, {"source": "agent", "message": "A dog."}]
    write_lines("logs/2-atif.json", [{"schema_version": "ATIF-v1.6", "agent": {"name": "a"}, "steps": steps}])
    screenshot = {"type": "computer_screenshot", "image_url": to_data_url(CAT)}
    question, answer = make_chat("Look.", "A cat.")["messages"]
    call = {"type": "computer_call", "call_id": "1", "action": {"type": "screenshot"}}
    result = {"type": "computer_call_output", "call_id": "1", "output": screenshot}
    write_lines("logs/3-computer.jsonl", [{"messages": [question, call, result, answer]}])
    release_dataset(sources=LOGS, formats=WITH_VISION)
    assert read_vision_pixels() == [list(map(decode_pixels, images)) for images in ([CAT, DOG], [DOG], [CAT])]


def test_vision_is_off_by_default_and_no_other_config_has_images():
    image_traces = [make_image_chat(CAT, passed=True), make_image_chat(CAT, answer="A dog.", passed=False)]
    with pytest.raises(RunError, match=r'1 run with images, set formats = \["sft", "vision"\]'):
        release_dataset(sources=write_traces(image_traces, outcome="passed"), formats=["sft"])
    sources = write_traces([*image_traces, make_chat("Hi", "Hello", passed=True)], outcome="passed")
    assert get_reject_reasons(sources=sources) == ["has_images", "not_passed", None]
    text_files = release_dataset(sources=sources).manifest.files
    manifest = release_dataset(sources=sources, formats=WITH_VISION).manifest
    assert [file for file in manifest.files if file.config != "vision"] == text_files
    assert {config: len(read_dataset_rows(config)) for config in manifest.rows} == dict.fromkeys(
        ["sft", "steps", "vision", "kto"], 1
    )
    split = next(iter(manifest.rows["vision"]))
    (row,) = load_hf_dataset(".distill/datasets/latest", "vision", split=split)
    assert row["images"][0].convert("RGBA").tobytes() == decode_pixels(CAT)[1]
    assert row["messages"][0]["content"] == [{"type": "image", "text": None}, {"type": "text", "text": "What is this?"}]
    assert release_dataset(sources=sources, formats=ALL_FORMATS).manifest.changes.removed == {"vision": 1}


@pytest.mark.parametrize("text", ["Password:", "api_key =", "Authorization: Bearer", "https://user:"])
def test_redaction_keeps_an_image_that_follows_a_secret_like_name(text):
    content = [{"type": "text", "text": text}, make_image_part(CAT), {"type": "text", "text": "ann@corp.io"}]
    release_dataset(sources=write_traces([make_chat(content, "A cat.")]), formats=["vision"])
    (row,) = read_dataset_rows("vision")
    assert (row["messages"][0]["content"], row["images"][0]["bytes"]) == (f"{text}\n<|media|>\n[EMAIL_1]", CAT)


def test_unusable_images_get_reject_reasons(monkeypatch):
    Path("logs").mkdir()
    Path("outside.png").write_bytes(CAT)
    Path("logs/link.png").symlink_to(Path("outside.png").absolute())
    Path("logs/large.png").write_bytes(CAT.ljust(MAX_IMAGE_BYTES + 1, b"\0"))
    PIL.Image.new("1", (8000, 5001)).save(wide := io.BytesIO(), "PNG")
    animation = make_image(1, "GIF", save_all=True, append_images=[PIL.Image.new("RGB", (24, 16))])
    monkeypatch.setattr(image_rules, "MAX_RUN_IMAGE_BYTES", 10 * len(DOG))
    cases = [
        ("damaged_image", make_image_chat(CAT[:500])),
        ("damaged_image", make_image_chat(b"<svg onload='alert(1)'/>")),
        ("damaged_image", make_chat([{"type": "image", "data": "A"}], "?")),
        ("missing_image", make_file_chat("absent.png")),
        ("missing_image", make_file_chat("x" * 300 + ".png")),
        ("oversized_image", make_file_chat("large.png")),
        ("oversized_image", make_image_chat(wide.getvalue())),
        ("oversized_image", make_chat([make_image_part(DOG)] * 11, "Many.")),
        *(
            ("has_media", make_file_chat(name))
            for name in ("../outside.png", "link.png", str(Path.cwd() / "outside.png"))
        ),
        ("has_media", make_chat([{"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a.png"}}], "?")),
        ("has_media", make_chat([make_image_part(DOG), {"type": "input_audio", "input_audio": {"data": "AAAA"}}], "?")),
        ("has_media", make_chat("Draw a dog.", [make_image_part(DOG)])),
        ("has_media", make_image_chat(animation)),
        ("has_media", make_chat("<image><image>Who?", "?", images=["large.png"])),
        ("has_media", make_chat(f"<|media:{compute_image_hash(DOG)}|>", "This text names a stored image.")),
    ]
    write_lines("logs/traces.jsonl", [trace for _, trace in cases])
    assert get_reject_reasons(sources=LOGS, formats=WITH_VISION) == [reason for reason, _ in cases]
    assert compute_image_hash(CAT) not in list_stored_images()


def test_duplicates_tasks_reviews_and_test_tasks_depend_on_the_image():
    Path("dog.png").write_bytes(DOG)
    Path("test.csv").write_text("id,prompt,images\nheld,What is this?,dog.png")
    sources = write_traces([make_image_chat(data) for data in (CAT, CAT, DOG, make_image(3))])
    settings = {"sources": sources, "formats": WITH_VISION, "near_duplicates": 0.5, "best_n": 1}
    table = build_curated_table(**settings)
    assert table["reject_reason"].to_list() == [None, "duplicate", None, None]
    assert table["task_id"].n_unique() == 3
    Path("distill.toml").write_text('sources = [{path = "traces.jsonl", all_good = true}]\nformats = ["vision"]')
    assert cli("reject", table["run_id"][3]).exit_code == 0
    assert get_reject_reasons(**settings, test_tasks="test.csv") == [
        None,
        "duplicate",
        "test_task",
        "rejected_in_review",
    ]


def test_image_files_are_tracked_kept_with_a_deleted_log_and_forgotten():
    Path("logs/run").mkdir(parents=True)
    write_lines("logs/run/traces.jsonl", [make_file_chat("shot.png"), make_image_chat(make_image(3))])
    write_lines("logs/other.jsonl", [make_image_chat(make_image(4))])
    settings = {"sources": LOGS, "formats": WITH_VISION}
    assert get_reject_reasons(**settings) == [None, "missing_image", None]
    for data in (CAT, DOG):
        Path("logs/run/shot.png").write_bytes(data)
        release_dataset(**settings, allow_shrink=True)
        assert read_vision_pixels()[1] == [decode_pixels(data)]
    assert compute_image_hash(CAT) not in list_stored_images()

    expected = read_vision_pixels()
    shutil.rmtree("logs/run")
    shutil.rmtree(".distill/cache")  # as after an upgrade
    release_dataset(**settings)
    assert read_vision_pixels() == expected
    assert cli("forget", "logs/run").exit_code == 0
    assert list_stored_images() == [compute_image_hash(make_image(4))]


def test_exports_write_image_files_and_move_context_to_the_user_turn():
    release_dataset(sources=write_traces([make_screenshot_trace()]), formats=["vision"])
    assert read_dataset_rows("vision")[0]["is_target"] == [False, False, False, True, False, True]
    assert cli("export", "vision", "--llama-factory", "-o", "data/shots.jsonl").exit_code == 0
    (row,) = read_lines("data/shots.jsonl")
    assert [(turn["role"], turn["content"].count("<image>")) for turn in row["messages"]] == [
        ("user", 1),
        ("assistant", 0),
        ("user", 1),
        ("assistant", 0),
    ]
    assert [Path("data", name).read_bytes() for name in row["images"]] == [CAT, DOG]
    assert json.loads(Path("data/dataset_info.json").read_text())["shots"]["columns"]["images"] == "images"
    assert cli("export", "vision", "-o", "trl.jsonl").exit_code == 0
    (row,) = read_lines("trl.jsonl")
    assert [part["type"] for part in row["messages"][2]["content"]] == ["text", "image", "text"]
    assert [Path(name).read_bytes() for name in row["images"]] == [CAT, DOG]
    assert cli("export", "vision", "--openai", "-o", "openai.jsonl").exit_code == 2


def test_review_page_shows_each_image_in_its_turn_to_an_authenticated_user():
    markup = b"<svg xmlns='http://www.w3.org/2000/svg'/>"
    table = build_curated_table(sources=write_traces([make_screenshot_trace(), make_image_chat(markup)]))
    cat_url, dog_url, markup_url = (f"/image?id={compute_image_hash(data)}" for data in (CAT, DOG, markup))
    with serve_review_page() as (base_url, login_url), requests.Session() as session:
        assert session.get(base_url + cat_url).status_code == 403
        session.get(login_url)
        trace_page, task_page = (session.get(f"{base_url}/run", params={"id": key}).text for key in table["run_id"])
        positions = list(map(trace_page.rindex, ["no such page", cat_url, "Opened.", dog_url, "Found it."]))
        assert (positions, task_page.count(f'src="{markup_url}"')) == (sorted(positions), 1)
        response = session.get(base_url + cat_url)
        assert (response.headers["Content-Type"], response.content) == ("image/png", CAT)
        assert not any(session.get(base_url + url).ok for url in (markup_url, "/image?id=../manifest.json"))
