"""The run directory. The volume is the truth: nothing else survives an attempt."""
