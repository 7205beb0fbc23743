"""Ways to act differently from the policy while training."""
