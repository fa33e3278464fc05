"""How a model takes a batch of tokens."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class TokenFormat:
    """What it takes to turn a stream of token ids into batches for one model."""

    ids: str
    """The key of the token ids."""
    labels: str | None
    """The key of the targets, where the batch has them."""
    ones: tuple[str, ...]
    """The keys that get all ones, such as `attention_mask`."""
    shift: bool | None
    """True when the data supplies next-token targets; False when the model shifts its labels itself.

    None if its loss is not known to compare each place with the next token.
    """
    vocab: int
    max_length: int | None
    """The longest sequence that the model takes, where that can be known."""
    ignored: int = -100
    """The label that the loss skips."""
    causal: bool = True
    """Whether the labels are the row's own tokens, each predicted from those before it."""
    positions: dict[str, int] = field(default_factory=dict)
    """The keys that count the places of a row, such as `position_ids`, each with its first value."""
    zeros: tuple[str, ...] = ()
    """The keys that get all zeros, such as `token_type_ids`."""
    triangles: dict[str, tuple[float, float, int]] = field(default_factory=dict)
    """The keys that are a causal mask over pairs of places: its value for the past, for the future, and its dims."""
    dtypes: dict[str, str] = field(default_factory=dict)
    """Of the keys that are not int64."""
    guessed: bool = False
    """Whether `shift` and `causal` were not read from the graph, as in a program of format 1."""

    @property
    def overlap(self) -> int:
        """The tokens that a row takes beyond its length."""
        return 1 if self.shift else 0
