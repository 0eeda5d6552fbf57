"""One module for each command but `run`. Each has a `main` that takes the parsed options and gives the exit code."""
