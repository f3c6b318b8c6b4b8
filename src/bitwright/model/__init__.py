"""What a model is made of, and how to run one block of it. `roles`, `selection` and `settings` import no torch."""
