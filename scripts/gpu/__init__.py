"""The steps of `make gpu`, and what runs them."""
