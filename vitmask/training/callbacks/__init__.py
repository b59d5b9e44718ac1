"""What happens around the optimiser steps of a run. `run.RunCallback` calls the rest, in order."""
