"""The loss on a CPU equals TRL's."""

import pytest

from distill_pipeline_tests.support.tiny_model import save_tiny_model


@pytest.mark.slow
@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize(("target_length", "expected_logit_shapes"), [(4, [(2, 7)]), (600, [])])
def test_loss_and_gradients_equal_those_of_trl(has_adapter, target_length, expected_logit_shapes):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    from distill_pipeline.training.target_loss import skip_context_logits

    targets = list(range(100, 100 + target_length))
    rows = [{"input_ids": [7] * length + targets, "labels": [-100] * length + targets} for length in (20, 23)]
    trainer = SFTTrainer(
        save_tiny_model("tiny"),
        SFTConfig("output", use_cpu=True, bf16=False, report_to="none"),
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(task_type="CAUSAL_LM") if has_adapter else None,
    )
    parameters = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]

    def compute_loss_and_gradients():
        loss = trainer.compute_loss(trainer.model, trainer.data_collator(rows), num_items_in_batch=50)
        return loss, torch.autograd.grad(loss, parameters)

    expected, logit_shapes = compute_loss_and_gradients(), []
    skip_context_logits(trainer)
    trainer.model.get_output_embeddings().register_forward_hook(lambda *call: logit_shapes.append(call[-1].shape[:2]))
    torch.testing.assert_close(compute_loss_and_gradients(), expected)
    assert logit_shapes == expected_logit_shapes
