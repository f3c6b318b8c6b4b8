"""The price of each legal scheme, the budget solver, and the plan."""
