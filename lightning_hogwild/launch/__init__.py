"""Starts and watches processes, and checks settings: all that the Trainer, Fabric and plain loops share."""
