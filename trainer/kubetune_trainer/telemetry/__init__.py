"""What a run tells the outside: the log, the console and Prometheus."""
