"""What Bitwright knows about architectures: tensor roles, expert layouts and routing rules. Imports no torch."""
