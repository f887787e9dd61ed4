"""The card's vision snippet, with SmolVLM's processor and TRL's trainer and collator."""

import re
from pathlib import Path

import pytest

from distill_pipeline.dataset.release.card import EXAMPLE_VISION_STUDENT
from distill_pipeline_tests.images.test_imports import make_screenshot_trace
from distill_pipeline_tests.support.pipeline import release_dataset, write_traces

pytestmark = pytest.mark.slow


def save_tiny_vision_model(directory):
    """Save a random model with SmolVLM's architecture and processor."""
    from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

    config = AutoConfig.from_pretrained(EXAMPLE_VISION_STUDENT)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config.vision_config.update(sizes)
    config.text_config.update(sizes | {"num_key_value_heads": 2, "head_dim": 8})
    AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    AutoProcessor.from_pretrained(EXAMPLE_VISION_STUDENT).save_pretrained(directory)
    return directory


def test_snippet_trains_with_loss_on_the_targets_alone():
    release_dataset(sources=write_traces([make_screenshot_trace()]), formats=["vision"])
    (snippet,) = re.findall(r"```python\n(.*?)```", Path(".distill/datasets/latest/README.md").read_text(), re.DOTALL)
    variables = {}
    exec(snippet.replace(EXAMPLE_VISION_STUDENT, save_tiny_vision_model("tiny")), variables)
    trainer = variables["trainer"]
    (batch,) = trainer.get_train_dataloader()
    labelled_text = trainer.processing_class.decode(batch["labels"][batch["labels"] != -100])
    assert [reply.strip() for reply in labelled_text.split("<end_of_utterance>")] == [
        '<tool_call>\n{"name": "open", "arguments": {"page": 1}}\n</tool_call>',
        "Found it.",
        "",
    ]
    assert (batch["pixel_values"].shape[1], trainer.state.global_step) == (2, 3)
    assert Path("vision-student/model.safetensors").exists()
