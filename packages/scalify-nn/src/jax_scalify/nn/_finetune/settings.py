"""What defines a run of fine-tuning. The defaults here are the command's."""

from dataclasses import dataclass

EPOCHS = 3
MOST_STEPS = 1000
LEARNING_RATE = 5e-5
ADAPTERS_LEARNING_RATE = 5e-4
RANK = 16


@dataclass(frozen=True)
class Settings:
    """The flags of these names. None stands for a default that depends on the data or on `lora`."""

    steps: int | None = None
    seed: int = 0
    batch_size: int = 8
    learning_rate: float | None = None
    context: int = 512
    lora: bool = False
    rank: int | None = None
