"""Takes model agents' calls to their providers' batch APIs, and brings the results back."""
