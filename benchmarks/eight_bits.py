"""A local teacher on 8-bit weights, which halves its time on a CPU with no bfloat16 instructions."""

from functools import partial
from unittest.mock import patch

import torch

from distill_pipeline.models.local import provider
from distill_pipeline.models.local.precision import replace_linear_layers

# A few inputs of a layer are outliers that would dominate the quantization range. They stay in floating point.
OUTLIER_COUNT = 48


class _EightBitLinear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        weight = linear.weight.detach().float()
        self.weight_scales = weight.abs().amax(1) / 127
        zeros = torch.zeros(len(weight), dtype=torch.long)
        quantized = torch.quantize_per_channel(weight, self.weight_scales.double(), zeros, 0, torch.qint8)
        self.packed = torch.ops.quantized.linear_prepack(quantized, None)
        self.transposed_weight = quantized.int_repr().T.contiguous()

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.flatten(0, -2).to(torch.float32, copy=True)
        outlier_indices = rows.abs().amax(0).topk(OUTLIER_COUNT).indices
        outputs = rows[:, outlier_indices] @ (self.transposed_weight[outlier_indices] * self.weight_scales)
        scales = rows.index_fill_(1, outlier_indices, 0).abs().amax(1, keepdim=True).clamp(min=1e-8)
        outputs.addcmul_(torch.ops.quantized.linear_dynamic(rows.div_(scales), self.packed, True), scales)
        return outputs.to(inputs.dtype).unflatten(0, inputs.shape[:-1])


def open_eight_bits(model_id: str) -> provider.LocalProvider:
    """Load `model_id`, whose linear layers must have no bias, with 8-bit weights."""
    quantize_layers = partial(replace_linear_layers, replacement=_EightBitLinear)
    with patch.multiple(provider, widen_linear_layers=quantize_layers, cpu_has_bfloat16=lambda: False):
        return provider.LocalProvider(model_id)
