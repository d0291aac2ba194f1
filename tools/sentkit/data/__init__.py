"""Reading, writing, sampling and splitting posts."""
