# Dagster reads this from the folder that DAGSTER_HOME names.
telemetry:
  enabled: false
freshness:
  enabled: true
python_logs:
  python_log_level: INFO
