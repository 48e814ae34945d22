"""What is trained: the two built-in workloads, and what they share."""
