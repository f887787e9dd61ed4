import copy
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from distill_pipeline.core.redaction import Redactor
from distill_pipeline_tests.core.redaction.samples import CASES, ORDINARY, split_samples
from distill_pipeline_tests.support.planted import PLANTED, noise

redact = Redactor().redact_text


def mark_placeholders(text):
    return re.sub(r"\[[A-Z_]+_1\]", "§", text)


@pytest.mark.parametrize("wrapper", ["{}", "疾病 β\n{}\nnext line"])
def test_only_the_value_is_replaced_in_each_template(wrapper):
    texts = [(wrapper.format(template), value) for template, value in CASES]
    assert [(text, value) for text, value in texts if mark_placeholders(redact(text.replace("§", value))) != text] == []


def test_json_encoded_text_gives_same_result():
    for template, value in CASES:
        text = template.replace("§", value)
        assert json.loads(redact(json.dumps({"out": text}, ensure_ascii=False))) == {"out": redact(text)}


@pytest.mark.parametrize("kind", PLANTED)
def test_known_secret_pattern_is_replaced(kind):
    secret, wrapper = PLANTED[kind]
    assert secret[-8:] not in redact(wrapper.format(secret))


def test_ordinary_text_is_unchanged():
    assert [redact(line) for line in split_samples(ORDINARY)] == split_samples(ORDINARY)


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("?to=ada.l%2Blab%40uni.org&x=1", "?to=[EMAIL_1]&x=1"),
        ("mail%20ada%40uni.org", "mail%20[EMAIL_1]"),
        ("ada@uni.org(Ada), [bob@uni.org], _cy@uni.org_", "[EMAIL_1](Ada), [[EMAIL_2]], _[EMAIL_3]_"),
        ("\\u003cjosé@münchen.de\\u003e", "\\u003c[EMAIL_1]\\u003e"),
        (
            "/home/ada/x.py, /Users/ada, C:\\Users\\Bo Li\\x",
            "/home/[USER_1]/x.py, /Users/[USER_1], C:\\Users\\[USER_2]\\x",
        ),
        ("projects/-Users-ada-shop/1.jsonl", "projects/-Users-[USER_1]-shop/1.jsonl"),
        ('{"pin": 4821, "n": 4821}', '{"pin": "[SECRET_1]", "n": 4821}'),
    ],
)
def test_surrounding_text_is_unchanged(text, redacted):
    assert redact(text) == redacted


def test_email_redaction_can_be_disabled():
    assert Redactor(emails=False).redact_text("ada@uni.org password=hunter22") == "ada@uni.org password=[SECRET_1]"


def test_placeholders_are_consistent_within_a_row():
    row = ["a@x.org wrote to b@x.org", "'hi\\nB@x.org'", "it is swordfish", "Password: swordfish", "swordfishes"]
    assert Redactor().redact([row, ["b@x.org", "swordfish"]]) == [
        ["[EMAIL_1] wrote to [EMAIL_2]", "'hi\\n[EMAIL_2]'", "it is [SECRET_1]", "Password: [SECRET_1]", "swordfishes"],
        ["[EMAIL_1]", "swordfish"],
    ]


@pytest.mark.parametrize("word", ["database", "production", "postgres", "12345678"])
def test_common_word_does_not_propagate(word):
    assert redact(f"DB_PASSWORD={word}\nuse {word} here") == f"DB_PASSWORD=[SECRET_1]\nuse {word} here"


@pytest.mark.parametrize(
    "template",
    [
        "db.internal:5432:shop:app:§",
        "# production\n*:*:*:app:§\n",
        "localhost:25060:*:postgres:§",
        "machine example.org\n\tlogin ada\n\tpassword §",
    ],
)
@pytest.mark.parametrize("password", ["Xk93mZq7Lw2", "swordfish", "a/b#c\\:d"])
def test_credential_file_layout_identifies_password(template, password):
    assert mark_placeholders(redact(template.replace("§", password))) == template


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("ada:§:19000:0:99999:7:::", f"$6${noise(16)}${noise(86)}"),
        ("ada:§", f"$apr1${noise(8)}${noise(22)}"),
        ('"ada" "§"', f"md5{noise(32, '0123456789abcdef')}"),
        ("Private-Lines: 2\n§\nPrivate-MAC: 0", f"{noise(64)}\n{noise(40)}"),
        ("[API_KEY_1]:§", noise(40)),
    ],
)
def test_credential_file_layout_identifies_hash_or_key(template, secret):
    text = template.replace("§", secret).replace("[API_KEY_1]", PLANTED["AWS key id"][0])
    assert mark_placeholders(redact(text)) == mark_placeholders(template)


@pytest.mark.parametrize("login", ["jsmith", "ada", "max", "will"])
def test_login_name_is_replaced_in_each_position_once_a_home_path_shows_it(login):
    row = [
        "§@laptop:~$ id\nuid=1000(§) USER=§",
        "-rw-r--r-- 1 § § 160 Jan 1 a.txt",
        "cd /home/§/src",
        "§  812  0.1 vim",
    ]
    assert Redactor().redact([[text.replace("§", login) for text in row]]) == [
        [text.replace("§", "[USER_1]") for text in row]
    ]


def test_login_name_is_not_replaced_inside_a_word_or_as_a_common_word():
    text = "ada adapts metadata, and will call max(1, 2)"
    assert redact(f"/home/ada /home/max /home/will {text}").endswith(f"[USER_3] [USER_1]{text[3:]}")


def test_default_password_does_not_propagate():
    assert redact("POSTGRES_PASSWORD=postgres\nimage: postgres") == "POSTGRES_PASSWORD=[SECRET_1]\nimage: postgres"


def test_dict_key_identifies_secret_and_input_is_not_mutated():
    def row(*values):
        return {
            "arguments": {"password": values[0], "user": "ada", "n": 0.7, "pin": values[1]},
            "env": [{"name": "DB_PASSWORD", "value": values[2]}, {"name": "DB_HOST", "value": "db1"}],
            "command": ["tool", "--token", values[3], "run"],
            "schema": {"api_key": {"type": "string", "description": "From the console", "default": values[4]}},
            values[5]: None,
        }

    raw_row = row('it\'s "q7"!x', 4821, "tiger", "abc123xyz", "k9", "ada@uni.org")
    raw_row["schema"]["api_key"]["default"] += "f2k1"
    before = copy.deepcopy(raw_row)
    assert Redactor().redact([raw_row]) == [row(*(f"[SECRET_{n}]" for n in range(1, 6)), "[EMAIL_1]")]
    assert raw_row == before


def test_configured_key_is_replaced_in_each_encoding():
    key = 'no known/shape "é"'
    redactor = Redactor([f"Bearer {key}\n", "ollama"])
    for encoded_key in (key, quote(key, safe=""), json.dumps(key)[1:-1]):
        assert redactor.redact_text(f"ollama{encoded_key}x") == "ollama[API_KEY_1]x"


def test_ids_stay_distinct():
    ids = ["ada@uni.org", "Ada@uni.org", "bob@uni.org", "run-1:bob@uni.org", "t1"]
    redacted_ids = [Redactor().redact_id(name) for name in ids]
    assert len(set(redacted_ids)) == len(ids)
    assert (redacted_ids[0], redacted_ids[-1], "@" in "".join(redacted_ids)) == ("[EMAIL_4683ea42aa35]", "t1", False)
    assert [Redactor().redact_id(name) for name in redacted_ids] == Redactor().redact(redacted_ids) == redacted_ids


FRAGMENTS = [*" \n\xa0=:@._-'\"\\,|;(<é\ud83d", "\\n", "token", "password", "x://u", "hunter22", "/home/", " is "]
FUZZ_TEXTS = st.lists(st.sampled_from([*FRAGMENTS, *(secret for secret, _ in PLANTED.values())])).map("".join)


@given(FUZZ_TEXTS)
@example("\ud83d")
def test_redaction_is_idempotent(text):
    redactor = Redactor()
    redacted = (batch := redactor.create_batch()).redact(text)
    assert (batch.has_unredacted_secret, redactor.redact_text(redacted)) == (False, redacted)


@given(FUZZ_TEXTS)
def test_json_stays_json(text):
    assert list(json.loads(redact(json.dumps({"out": text, "n": 1})))) == ["out", "n"]


def test_threads_share_a_redactor():
    text = "filler " * 50_000 + "password=hunter22"
    with ThreadPoolExecutor(4) as pool:
        assert {result[-10:] for result in pool.map(redact, [text] * 40)} == {"[SECRET_1]"}


def test_redaction_does_not_import_polars():
    code = "import sys, distill_pipeline.core.redaction as r; "
    code += "r.Redactor().redact_text('a@b.org'); print('polars' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
