"""What each verb does, from checked options to its result."""
