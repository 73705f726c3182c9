"""Writes checkpoints and rescue files, and reads their record of where each worker was."""
