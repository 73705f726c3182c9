"""What makes all workers hold the same module again, after a synchronous step. Start at ``synchroniser``."""
