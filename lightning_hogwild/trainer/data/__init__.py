"""Adjusts loaders, and loads any batch of any shard. It knows nothing of the loops."""
