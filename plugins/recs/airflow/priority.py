"""Keeps a backfill from starving the daily run."""

from typing import Any

from airflow.task.priority_strategy import PriorityWeightStrategy


class BackfillsLast(PriorityWeightStrategy):
    """At equal weights Airflow starts the oldest date first, which would put today behind a whole backfill."""

    def get_weight(self, ti: Any) -> int:
        return 0 if ti.run_id.startswith("backfill__") else 1
