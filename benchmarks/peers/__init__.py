"""The common ways to run a model's weights without sentkit."""
