"""Acting, recording and learning as pure functions of one seed's state."""
