"""Learns on a plant whose steps are dear, by fitting a model between its episodes."""
