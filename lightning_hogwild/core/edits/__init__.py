"""Changes to the weights that no optimizer made: how they are found, and how they reach the shared model once."""
