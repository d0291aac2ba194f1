"""Classified posts in a database: trends, alerts and a review queue."""
