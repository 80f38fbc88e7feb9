"""What the trainer, the operator and the commands share: the spec, the status, the run id and the records."""
