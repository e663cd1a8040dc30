"""What the two exporters share."""
