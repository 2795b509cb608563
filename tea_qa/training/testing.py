"""Score a trained model, and calibrate its answers' scores on held-out questions."""

import json
from pathlib import Path
from typing import Any

from tea_qa.calibration import fit_calibration
from tea_qa.scoring.results import Predictions
from tea_qa.storage import write_json
from tea_qa.training.trainer import TEATrainer, flatten_scores


def score_and_calibrate(trainer: TEATrainer) -> tuple[Predictions, dict[str, Any]]:
    """Return the test's predictions and results. The calibration is added to the saved model's config."""
    data = trainer.data
    answers = trainer.answer_examples(data.test)
    predictions, results = trainer.score_answers(data.test, answers)
    trainer.log(flatten_scores(results, "test"))
    if not data.calibration:
        return predictions, results

    if data.calibration is not data.test:
        answers = trainer.answer_examples(data.calibration)
    if data.calibration is data.validation:
        _, results["validation"] = trainer.score_answers(data.validation, answers)
    if trainer.args.should_save:
        path = Path(str(trainer.args.output_dir), "config.json")
        write_json(
            path, json.loads(path.read_bytes()) | {"calibration": fit_calibration(data.calibration, answers)}
        )
    return predictions, results
