"""The command line. Commands import their library when they run, which keeps `--help` quick."""
