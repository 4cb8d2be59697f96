"""Files and large values, beside the log. Each belongs to one user, and stays while something holds it."""
