"""Refuses a source whose own contents show that it would be misread."""
