"""Fine-fine_tuning."""
