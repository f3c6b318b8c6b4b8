"""Find faults in a checkpoint from its headers and its small tensors. Only `live.py` imports torch.

`checks/` looks for the faults. `biases.py` reads the routers' selection biases, `precision.py` measures what a cast
would do to them, and `repair.py` centres them. `gate.py` decides on deployment, and `results.py` holds the report.
"""
