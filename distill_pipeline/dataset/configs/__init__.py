"""The dataset's configs. The first that has rows is the default."""

from distill_pipeline.dataset.configs import dpo, kto, sft, steps, tools, vision

_CONFIGS = [sft.CONFIG, steps.CONFIG, tools.CONFIG, vision.CONFIG, dpo.CONFIG, kto.CONFIG, sft.JUDGE, sft.REFLEXION]
CONFIGS = {config.name: config for config in _CONFIGS}
KEPT_RUN_CONFIGS = [name for name, config in CONFIGS.items() if config.kinds in (("kept",), ("vision",))]
