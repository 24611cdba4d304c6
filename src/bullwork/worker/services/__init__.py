"""What runs beside the jobs, and correctness depends on."""
