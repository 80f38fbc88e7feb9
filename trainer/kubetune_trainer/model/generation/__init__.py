"""Generates replies in batches, for samples, metrics, the commands and the tasks that train on their own replies."""
