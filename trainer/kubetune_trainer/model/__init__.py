"""The model: loading it, and running it on rows with no padding."""
