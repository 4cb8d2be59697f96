"""`runtree eval`: rehearses past runs on a folder, and sets the old beside the new."""
