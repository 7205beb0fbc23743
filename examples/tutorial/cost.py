def reward(now, after):
    """The negated square of the error, from two rows of the log."""
    return -((after["temperature"] - now["setpoint"]) ** 2)
