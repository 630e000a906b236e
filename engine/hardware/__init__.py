"""Facts of the machine: GPUs, RAM, cgroups and memory bandwidth. It knows no model."""
