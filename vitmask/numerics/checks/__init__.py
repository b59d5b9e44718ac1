"""The tests that `check_attention` runs on an attention function. `suite` lists them."""
