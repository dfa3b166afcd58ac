"""Prints DuckDB's seconds for each stream's latency percentiles in a CSV, and those, as JSON."""

import json
import sys
import time

import duckdb

QUERY = """
SELECT side, direction, count(latency_ns), quantile_disc(latency_ns, [0.5, 0.9, 0.99, 0.999, 0.9999]), max(latency_ns)
FROM read_csv(?, header = true, types = {'latency_ns': 'BIGINT'})
WHERE status = 'ok' GROUP BY ALL ORDER BY ALL
"""

database = duckdb.connect(config={"threads": 2})
database.execute("SET enable_progress_bar = false")
started = time.monotonic()
streams = database.execute(QUERY, [sys.argv[1]]).fetchall()
print(json.dumps({"seconds": time.monotonic() - started, "streams": streams}))
