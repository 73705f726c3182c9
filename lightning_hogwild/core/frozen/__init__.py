"""Parameters that are not trained, and cost nothing until they change."""
