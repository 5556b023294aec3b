"""The commands. Each imports the core only once it runs, so that `--help` and refusals are quick."""
