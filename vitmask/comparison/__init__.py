"""Comparing runs, from their directories alone.

`verdicts.compare` loads the `runs`, sorts them into `arms` by their `labels`, and asks two questions of each
arm: is it the same computation (`evidence`, from the probes' `findings`), and does it train as well
(`outcomes`, by `statistics`)? `answers` puts that into words, which `tables`, `figures`, `report` and
`publishing` show.
"""
