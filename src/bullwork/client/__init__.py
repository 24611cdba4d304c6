"""What any process does with jobs: enqueue them, wait for them, and look at them."""
