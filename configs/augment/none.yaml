# The evaluation crop, unchanged.
