"""Types, protocols and errors that every other layer shares."""
