"""What a program's code assumes of the device that it runs on."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Answer:
    """What `torch.cuda` told the model."""

    question: str
    """A function's name; for `get_device_properties`, with a dot and the property's."""
    text: str
    line: str
    building: bool = False
    """Whether the model's file or constructor asked, rather than `forward` on a GPU."""


@dataclass(frozen=True)
class DeviceUse:
    type: str = "cpu"
    """What the model was traced for: "cpu" or "cuda"."""
    difference: tuple[str, ...] = ()
    """Where it does something else on the other of the two, as lines of an error. Empty if the code serves both."""
    answers: tuple[Answer, ...] = ()
    kernels: tuple[str, ...] = ()
    """The packages whose CUDA kernels the code calls."""
    spared: tuple[str, ...] = ()
    """The packages whose kernels the model would take on a GPU that has them, where this code has the slow form."""

    def joined(self, other: "DeviceUse") -> "DeviceUse":
        """The device use of code that has the parts of both."""
        return replace(
            self,
            difference=self.difference or other.difference,
            answers=tuple(dict.fromkeys((*self.answers, *other.answers))),
            kernels=tuple(sorted({*self.kernels, *other.kernels})),
            spared=tuple(sorted({*self.spared, *other.spared})),
        )
