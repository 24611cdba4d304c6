"""Where handlers run: on the loop, in threads, or in processes."""
