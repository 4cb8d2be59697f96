"""`runtree calibrate`."""
