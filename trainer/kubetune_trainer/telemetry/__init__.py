"""What a run tells the outside: the log, the console, metrics.jsonl, Prometheus and the trackers."""
