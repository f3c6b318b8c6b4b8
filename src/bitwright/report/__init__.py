"""What people see: the terminal, the HTML pages and the model card."""
