"""Translators as a user would write them. Their sentences are model-written."""

import os
import signal
from pathlib import Path

from data_prep.translation.corpora import TranslatorArguments, translate_to_pairs
from data_prep.translation.translator import Translator
from tea_qa.corpus.example import Example

PHRASE_BOOK = {
    "What is ground?": "Was wird gemahlen?",
    "The mill grinds rye.": "Die Mühle mahlt Roggen.",
    "Hotel California.": "Hotel California.",
    "A ferry links the two villages every hour.": "Eine Fähre verbindet die beiden Dörfer jede Stunde.",
    "The bridge opened in 1931 after four years of work.": "Die Brücke wurde 1931 nach vier Jahren eröffnet.",
    "The river freezes over during the coldest weeks of winter.": "Der Fluss friert im Winter zu.",
    "It is old.": "Sie ist alt.",
    "It rains.": "Es regnet.",
}


class Uppercase(Translator):
    """Logs each sentence to $TRANSLATOR_LOG, and is killed on receiving $FATAL_SENTENCE."""

    batch_size = 2

    def translate(self, sentences):
        if os.environ.get("FATAL_SENTENCE") in sentences:
            os.kill(os.getpid(), signal.SIGKILL)
        with Path(os.environ["TRANSLATOR_LOG"]).open("a") as log:
            log.writelines(f"{sentence}\n" for sentence in sentences)
        return ["no no no no no no no no" if "loop" in text.lower() else text.upper() for text in sentences]

    def retry(self, sentences):
        return self.translate([sentence.replace("loop once", "recover") for sentence in sentences])


class Titlecase(Translator):
    """Also garbles the glossary's placeholders."""

    def translate(self, sentences):
        return [sentence.title().replace("Zqx", "") for sentence in sentences]


class PhraseBook(Translator):
    """Tests replace `look_up` to simulate a failure, and read `received`."""

    name = "phrase book"
    look_up = staticmethod(PHRASE_BOOK.get)
    received = []

    def translate(self, sentences):
        self.received.extend(sentences)
        return [self.look_up(sentence) for sentence in sentences]


class ContextAware(Uppercase):
    """Appends the size of each sentence's passage, which only `translate_passages` can see."""

    def translate_passages(self, passages):
        results = []
        for context, questions in passages:
            outputs = [f"{text.upper()} {len(context)}/{len(questions)}" for text in context + questions]
            results.append(self.check_translations(context + questions, outputs))
        return results


def select_translator(name):
    return TranslatorArguments(translator=f"translation.custom_translators:{name}")


def translate_contexts(contexts, arguments, target="de"):
    """Each context's translation, or the reason for dropping it. The questions need no translation."""
    examples = [Example(str(index), "en", "?", context) for index, context in enumerate(contexts)]
    pairs = translate_to_pairs(examples, target, arguments)
    return [pair.drop_reason or pair.translated.context for pair in pairs]
