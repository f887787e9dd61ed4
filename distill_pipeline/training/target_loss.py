"""A faster loss for `SFTTrainer` on a CPU, where TRL computes logits for the context and the padding too.

Only a student's train.py imports this module.
"""

import inspect
from typing import Any

from torch.nn import functional

from distill_pipeline.training.exports.tokenized import NO_LOSS

# These logits are held at once. A micro-batch that needs more goes to TRL, which computes them in chunks.
MAX_LOGIT_ROWS = 1024


def skip_context_logits(trainer: Any) -> None:
    """Make `trainer` compute the same loss from only the positions at which some row of a micro-batch has a label."""
    base_model = trainer.model.get_base_model() if hasattr(trainer.model, "peft_config") else trainer.model
    can_select_logits = "logits_to_keep" in inspect.signature(type(base_model).forward).parameters
    if trainer.aux_loss_enabled or not (can_select_logits and trainer.model_accepts_loss_kwargs):
        return
    compute_chunked_loss = trainer.compute_loss

    def compute_loss(model: Any, inputs: dict[str, Any], num_items_in_batch: Any) -> Any:
        next_labels = inputs["labels"][:, 1:]
        (positions,) = (next_labels != NO_LOSS).any(0).nonzero(as_tuple=True)
        if len(next_labels) * len(positions) > MAX_LOGIT_ROWS:
            return compute_chunked_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        model_inputs = {name: inputs[name] for name in ("input_ids", "attention_mask")}
        logits = model(**model_inputs, logits_to_keep=positions, use_cache=False).logits
        labels = next_labels[:, positions].flatten()
        return functional.cross_entropy(logits.flatten(0, 1).float(), labels, reduction="sum") / num_items_in_batch

    trainer.compute_loss = compute_loss
