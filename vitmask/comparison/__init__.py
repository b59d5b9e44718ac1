"""Two verdicts on each backend, from run directories alone: the same computation, and as good a result?"""
