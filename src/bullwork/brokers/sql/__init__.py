"""What the SQL stores share: how a row becomes a job, what its rank means, and paging. Each has its own queries."""
