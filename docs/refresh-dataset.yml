# Save as .github/workflows/refresh-dataset.yml, beside your distill.toml and a requirements.txt
# that names distill-pipeline[s3] by its git URL.
#
# Add STATE_URL (such as s3://your-bucket/distill) and AWS_REGION to the repository's variables, and the keys below to
# its secrets. The raw records are not redacted, so the bucket must be private.
name: Refresh the dataset

on:
  schedule:
    - cron: "0 2 * * *"
  workflow_dispatch:

concurrency: refresh-dataset

permissions:
  contents: read

jobs:
  refresh:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14"
      - run: pip install -r requirements.txt

      - name: Materialize
        # Without state_url, every job would start from nothing and pay for every task again.
        run: |
          : "${DISTILL_STATE_URL:?Add STATE_URL to the variables of this repository.}"
          dagster asset materialize --select '*' -m distill_pipeline.definitions
        timeout-minutes: 330
        env:
          DISTILL_STATE_URL: ${{ vars.STATE_URL }}
          DISTILL_API_KEY: ${{ secrets.DISTILL_API_KEY }}
          AWS_REGION: ${{ vars.AWS_REGION }}
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
