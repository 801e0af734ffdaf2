"""Where a run stands."""

from dataclasses import dataclass

from facemill.training.recipe import Recipe


@dataclass
class Progress:
    recipe: Recipe
    images: int  # in an epoch
    step: int = 0  # steps taken
    seen: int = 0  # images that they covered, over all ranks
    score: float | None = None  # of this step, if it was verified
    saved_step: int | None = None  # of the newest checkpoint

    def advance(self) -> None:
        self.step, self.seen, self.score = self.step + 1, self.seen + self.recipe.batch, None

    @property
    def finished(self) -> bool:
        return self.seen >= self.recipe.total

    @property
    def last_step(self) -> int:
        return self.recipe.steps(self.recipe.total, self.step, self.seen)

    @property
    def epoch(self) -> int:
        """The epoch in which the latest step began, from 0."""
        return max(0, self.seen - self.recipe.batch) // self.images

    @property
    def epoch_ended(self) -> bool:
        return self.seen // self.images > self.epoch

    @property
    def rate(self) -> float:
        """The backbone's learning rate in the latest step."""
        return self.recipe.backbone_lr * self.recipe.rate_factor(max(0, self.seen - self.recipe.batch))

    def every(self, steps: int) -> bool:
        return self.step % steps == 0 or self.finished
