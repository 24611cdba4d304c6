"""The work that runs beside the jobs, and that correctness depends on."""
