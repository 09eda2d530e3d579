"""Helpers shared by the Python tests. pytest imports them from tests/, as `support.<module>`."""
