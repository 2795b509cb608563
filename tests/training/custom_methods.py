"""Methods as a user would write them, for `--method training.custom_methods:CLASS`."""

from dataclasses import dataclass

from tea_qa.flags import flag
from tea_qa.training.method import BaseMethod, MethodArguments


@dataclass
class ScaledArguments(MethodArguments):
    translated_weight: float = flag(1.0, "the weight of the translated term")


class Scaled(BaseMethod):
    arguments_class = ScaledArguments

    def __init__(self, arguments):
        super().__init__(arguments)
        self.events, self.batches = [], []

    def begin_update(self, batches, forward):
        self.events.append(f"begin {len(batches)}")

    def loss_terms(self, step):
        self.events.append("loss")
        self.batches.append(step.batch)
        terms = super().loss_terms(step)
        return terms | {"translated": self.arguments.translated_weight * terms["translated"]}

    def end_update(self):
        self.events.append("end")


class InfiniteTerm(BaseMethod):
    def loss_terms(self, step):
        return super().loss_terms(step) | {"ratio": step.output.start_logits.square().sum() / 0}


class OverflowingGradientNorm(BaseMethod):
    """The loss and the gradients are finite in fp32, but the sum of their squares is not."""

    def loss_terms(self, step):
        return {name: 1e25 * term for name, term in super().loss_terms(step).items()}
