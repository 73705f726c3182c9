"""WorkerMonitor: measures where each worker's time goes, shows it, and says what would help."""
