"""When a KL is so far above a reference that the files must be at fault."""

#: A sound file's KL may be this many times a reference's, and so many nats more. A few hundred tokens are that noisy.
FACTOR = 2
SLACK = 0.02
#: A runtime that adds this many nats has ruined the model, even if its own arithmetic is the cause.
RUINOUS = 0.5


def is_far_above(kl: float, reference: float) -> bool:
    """Tell whether a KL exceeds a reference's by more than chance explains."""
    return kl > FACTOR * reference + SLACK


def is_ruinous(runtime_kl: float, decoded_kl: float) -> bool:
    """Tell whether a runtime loses so much more than the decoded weights do that no cause can excuse it."""
    return runtime_kl > FACTOR * decoded_kl + RUINOUS
