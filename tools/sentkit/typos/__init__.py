"""Replacements for the homophone typos in Chinese posts."""
