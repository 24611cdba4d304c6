"""Jobs, tasks and their options as data. Nothing here does I/O."""
