"""Stands in for a plant's historian: writes heater.csv, of six hours under the PID."""

from datetime import datetime, timedelta

import numpy as np
from heater import PID, Heater

rng, time = np.random.default_rng(0), datetime(2026, 3, 2, 6)
with open("heater.csv", "w", encoding="utf-8") as log:
    print("time,batch,temperature (°C),setpoint (°C),flow (l/s),valve (%)", file=log)
    for batch in range(54):
        heater, pid = Heater(), PID()
        readings, is_over = heater.reset(seed=1_000 + batch)[0], False
        while not is_over:
            valve = np.clip(pid(readings)[0] + rng.normal(0, 2), 0, 100)  # With a test signal.
            print(time, batch, *(f"{x:.2f}" for x in (*readings, valve)), sep=",", file=log)
            readings, _, _, is_over, _ = heater.step([valve])
            time += timedelta(seconds=1)
