"""`specgen import`: an OpenMMLab config as a spec."""
