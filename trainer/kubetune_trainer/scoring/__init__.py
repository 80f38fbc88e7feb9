"""Scores generated replies, for evaluation metrics and for rewards."""
