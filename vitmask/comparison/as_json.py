from vitmask.comparison.report import as_json as plain  # FORWARD
