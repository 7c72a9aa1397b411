"""The engines on one GPU beside their best peers. See `__main__`."""
