"""What the doctor knows beyond the plan: the machine, other engines, and their logs."""
