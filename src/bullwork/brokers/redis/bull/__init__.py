"""Bull's side of the format: job hashes, options and repeatable jobs. Nothing here does I/O."""
