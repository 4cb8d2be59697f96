"""What a deletion does in the store. Every function is safe to repeat."""
