"""What `auto` finds out about a task while it trains, and what it then changes."""
