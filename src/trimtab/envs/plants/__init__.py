"""Plants as engineers have them, made into environments by a short statement."""
