"""Export, quantisation, building and validation of a model's engines."""
