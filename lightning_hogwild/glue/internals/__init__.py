"""Every use of a private name of Lightning or torchmetrics. :mod:`.names` checks at start-up that they exist."""
