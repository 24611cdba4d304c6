"""Operating a running system. The command line and the dashboard share this."""
