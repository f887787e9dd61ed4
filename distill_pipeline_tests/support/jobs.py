"""Run Dagster jobs in this process, and read their events."""


def run_job(defs, job="refresh_dataset", settings=None, **options):
    """`settings` are what a user types in the Launchpad."""
    if settings is not None:
        options["run_config"] = {"resources": {"settings": {"config": settings}}}
    return defs.resolve_job_def(job).execute_in_process(raise_on_error=False, **options)


def get_failure_messages(result):
    return str([event.event_specific_data.error.message for event in result.get_step_failure_events()])


def get_metadata(result, asset_name):
    (event,) = (event for event in result.get_asset_materialization_events() if event.asset_key.path[-1] == asset_name)
    return {name: entry.value for name, entry in event.materialization.metadata.items()}
