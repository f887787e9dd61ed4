from pathlib import Path

import pytest

from distill_pipeline.core.settings import load_settings
from distill_pipeline.errors import ConfigurationError


def test_later_layer_takes_precedence(monkeypatch):
    Path("distill.toml").write_text('\ufeffSamples = 2\nconcurrency = 2\nbest_n = 2\nsources = "a"', encoding="utf-8")
    monkeypatch.setenv("DISTILL_CONCURRENCY", "3")
    monkeypatch.setenv("DISTILL_BEST_N", "3")
    monkeypatch.setenv("DISTILL_FORMATS", "sft, dpo")
    settings = load_settings({"best_n": 4})
    assert (settings.samples, settings.concurrency, settings.best_n, settings.formats) == (2, 3, 4, ["sft", "dpo"])
    assert settings.sources[0].path == Path("a")


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("modelid = 'x'", "distill.toml: unknown setting 'modelid'. Did you mean 'model_id'"),
        ("[[sources]]\npath = 'a'\noutcom = 'r'", "Did you mean 'outcome'"),
        ("state_dir = 's3://bucket/x'", "distill.toml: state_dir.*not a URL.*state_url"),
        ("samples = 0", "distill.toml: samples"),
        ("\nsamples =\n", "distill.toml.*line 2"),
        ("api_base = 'localhost:8000'", "distill.toml: api_base.*must start with http"),
        ("[request]\nstream = true", "distill.toml: request.*'stream' is set by the pipeline"),
        ("[[stronger_teachers]]\nmodel_id = 'a'\napi_key = 'b'", "Did you mean 'api_key_env'"),
    ],
)
def test_error_names_origin_and_key(toml, message):
    Path("distill.toml").write_text(toml)
    with pytest.raises(ConfigurationError, match=message):
        load_settings()


def test_error_never_quotes_api_key():
    with pytest.raises(ConfigurationError) as raised:
        load_settings({"api_key": ["hush-hush"]})
    assert "hush" not in str(raised.value)
