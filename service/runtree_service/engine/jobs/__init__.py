"""Work on many trees at once, as a run that the server itself carries out."""
