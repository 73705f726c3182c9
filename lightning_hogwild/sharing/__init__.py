"""The shared model and the workers' ties to it. This layer uses torch alone, and works without a Trainer."""
