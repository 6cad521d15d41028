"""Gives each Slurm job its own VMs, from hooks of slurmctld."""
