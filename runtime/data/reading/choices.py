"""What a run says of its sources, beside their names."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from dscc.runtime.spec.errors import DsccError


@dataclass(frozen=True)
class Reading:
    token_dtype: str | None = None
    """Of the token files that have no header."""
    mix: tuple[float, ...] | None = None
    """The weight of each source. Without them, the sources' rows are shuffled together."""
    stream: bool | None = None
    """Whether a large source is tokenised as it is needed, which is the default."""

    def require_sources(self, count: int) -> None:
        """Refuses weights that are not for so many."""
        if self.mix and count < 2:
            raise DsccError(
                "--mix weighs two or more sources, each with a --data of its own",
                "a folder or a glob is one source; write, for example, --data web --data code --mix 7,3",
            )
        if self.mix and len(self.mix) != count:
            raise DsccError(
                f"--mix {shown_mix(self.mix)} does not have one weight for each of the {count} sources",
                "give them in the order of the --data flags; a folder or a glob is one source",
            )

    def arguments(self) -> list[str]:
        """The flags that say the same."""
        values = {"--token-dtype": self.token_dtype, "--mix": self.mix and shown_mix(self.mix)}
        words = [word for flag, value in values.items() if value for word in (flag, str(value))]
        return [*words, "--no-stream"] if self.stream is False else words


def parse_mix(text: str) -> tuple[float, ...]:
    """The weights in `7,3`, `0.7, 0.3` or `70%,30%`."""
    way_out = "give a number above 0 for each --data, as in --mix 7,3"
    try:
        weights = tuple(float(word.removesuffix("%")) for word in re.split(r"\s*,\s*|\s+", text.strip()))
    except ValueError:
        raise DsccError(f"--mix is {text!r:.60}", way_out) from None
    for weight in weights:
        if not 0 < weight < math.inf:
            raise DsccError(f"--mix has a weight of {weight:g}", way_out)
    return weights


def shown_mix(weights: tuple[float, ...]) -> str:
    return ",".join(str(weight).removesuffix(".0") for weight in weights)


def is_same_mix(weights: tuple[float, ...], others: tuple[float, ...] | None) -> bool:
    """Whether they are the same shares, as `7,3` and `0.7,0.3` are."""
    return others is not None and shares_of(weights) == shares_of(others)


def shares_of(weights: tuple[float, ...]) -> list[Fraction]:
    exact = [Fraction(str(weight)) for weight in weights]  # As they were written, and not as floats.
    return [weight / sum(exact) for weight in exact]
