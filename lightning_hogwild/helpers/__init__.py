"""Helpers for going from one device to several. None of them needs the Hogwild strategy."""
