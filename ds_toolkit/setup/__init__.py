"""From settings to a job, and from a job to its trainer."""
