"""A translation with its review: corrections go in, and a workbook comes out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from data_prep.outputs import is_replaceable, mark_as_generated
from data_prep.projection import Pair, project_answers, report_and_filter_pairs
from data_prep.review.corrections import (
    Correction,
    apply_corrections,
    index_corrections,
    merge_corrections,
    read_corrections,
)
from data_prep.review.rows import DROP, KEEP
from data_prep.review.workbook import build_rows, write_workbook
from data_prep.translation.corpora import TranslatorArguments, translate_to_pairs
from tea_qa.corpus.example import Example
from tea_qa.corpus.formats import resolve_source
from tea_qa.corpus.languages import normalize_language_code
from tea_qa.corpus.reading import Corpus
from tea_qa.errors import UserError, escape_control_characters


def read_corrections_files(specs: Sequence[str], targets: Sequence[str]) -> dict[str, list[Correction]]:
    """The corrections in each `[LANG=]FILE`, by target language."""
    by_target: dict[str, list[Correction]] = {target: [] for target in targets}
    for source in map(resolve_source, specs):
        if not (corrections := read_corrections(source.path or Path(source.name))):
            print(escape_control_characters(f"{source.name} has no edited row and no action"))
        default_language = source.language or (targets[0] if len(targets) == 1 else None)
        for correction in corrections:
            stated = correction.cells.get("language", "").strip()
            language = normalize_language_code(stated) if stated else default_language
            if language is None:
                raise UserError(
                    f"{correction.location} names no language. Give --corrections_file LANG=FILE."
                )
            if language not in targets:
                raise UserError(f"{correction.location} is for {language}, which is not in --target_langs.")
            by_target[language].append(correction)
    return by_target


class ReviewedTranslation:
    """The workbook in the output directory stores the corrections, so that later runs apply them too."""

    def __init__(
        self,
        sources: Sequence[Example],
        target: str,
        output_directory: Path,
        corrections: Sequence[Correction],
    ) -> None:
        """Reads and validates all corrections, before any slow work."""
        self.sources, self.target = sources, target
        self.path = output_directory / f"{target}.review.xlsx"
        stored = read_corrections(self.path) if self.path.exists() and self.path.stat().st_size else []
        stored_by_id, self.obsolete = index_corrections(stored, sources)
        given_by_id, obsolete = index_corrections(corrections, sources)
        self.corrections = merge_corrections(stored_by_id, given_by_id)
        for location in dict.fromkeys(correction.location for correction in self.obsolete + obsolete):
            print(escape_control_characters(f"Skipping {location}: its source row has changed or is gone"))

    def run(self, arguments: TranslatorArguments, corpus: Corpus) -> list[Example]:
        """Write the workbook, with the user's own columns from `corpus`, and return the kept examples."""
        pairs = _project_with_rejected_answers(
            translate_to_pairs(self.sources, self.target, arguments), arguments
        )
        pairs, actions = apply_corrections(pairs, self.corrections)
        if counts := Counter(actions.values()):
            print(
                f"Corrections for {self.target}: {counts[KEEP]:,} rows replaced, {counts[DROP]:,} struck out"
            )
        name = escape_control_characters(self.path)
        if is_replaceable(self.path):
            languages = {source.language for source in self.sources}
            glossaries = {
                language: arguments.create_glossary(language, self.target) for language in languages
            }
            rows = build_rows(pairs, actions, corpus, glossaries)
            # A run on a part of the data must not erase the corrections of the rest.
            write_workbook(self.path, rows + [correction.cells for correction in self.obsolete])
            mark_as_generated(self.path)
            print(f"Wrote {name}")
        else:
            print(f"Kept the edited {name}. To get a new one, move it and give it as --corrections_file.")
        return report_and_filter_pairs(pairs, self.target)


def _project_with_rejected_answers(pairs: Sequence[Pair], arguments: TranslatorArguments) -> list[Pair]:
    """A pair that is dropped for its confidence keeps its answer, for the reviewer to accept or correct."""
    projected = project_answers(pairs, arguments)
    unfiltered = project_answers(pairs, replace(arguments, min_answer_confidence=0))  # From the cache.
    return [
        replace(pair, translated=other.translated) if pair.drop_reason else pair
        for pair, other in zip(projected, unfiltered, strict=True)
    ]
