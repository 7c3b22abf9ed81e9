"""Runs a search somewhere else: as a Ray Job, or on the nodes of a Slurm job."""
