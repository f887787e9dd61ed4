load_from:
  - python_module: distill_pipeline.definitions
