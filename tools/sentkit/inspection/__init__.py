"""Dataset statistics, drift between datasets, and inter-annotator agreement."""
