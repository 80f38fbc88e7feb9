"""The operator. It never imports torch."""
