"""What the user asked for, and the settings that follow from it."""
