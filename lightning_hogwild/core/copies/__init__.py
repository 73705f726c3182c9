"""How trained parameters reach the shared model: as aliases or through local copies. Start at ``exchanger``."""
