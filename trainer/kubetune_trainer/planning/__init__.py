"""What a run will need, worked out from shapes alone, and the settings that follow from that."""
