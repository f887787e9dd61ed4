"""What Dagster itself costs: four assets that do nothing, in one process."""

import dagster as dg

assets = [dg.asset(name=f"step_{n}", deps=[f"step_{n - 1}"] * (n > 0))(lambda: None) for n in range(4)]
defs = dg.Definitions(assets=assets, executor=dg.in_process_executor)
