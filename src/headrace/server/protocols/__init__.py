"""Each API as a translation: its request into a job, and the job's progress into its reply."""
