"""Running the runs of sweeps on this machine."""
