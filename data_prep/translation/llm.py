"""Translation by a chat model behind any OpenAI-compatible server."""

import json
import os
import re
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import openai

from data_prep.translation.prompts import (
    Request,
    build_messages,
    detect_chat_fault,
    group_questions_by_chunk,
    parse_reply,
    split_into_chunks,
    strip_added_markup,
)
from data_prep.translation.retries import TransientError, request_with_retries
from data_prep.translation.translator import Passage, Translation, Translator, needs_translation
from tea_qa.errors import UserError

API_KEY_VARIABLE = "OPENAI_API_KEY"
# The sentences before a chunk that stay in view, for its pronouns.
PRECEDING_SENTENCE_COUNT = 3
# Beyond one token per input character, for scripts that tokenize badly and for a short reasoning block.
EXTRA_REPLY_TOKENS = 2048
# A rejection of one text. Any other would recur for every request.
_TEXT_REJECTION = re.compile(r"context.(size|length|window)|too (long|large)|content.(filter|policy|manage)")


class OpenAITranslator(Translator):
    """Translates each passage whole, then its questions with the passage and its translation in view."""

    online_service: str

    def __init__(
        self, source: str, target: str, base_url: str, model: str, concurrency: int, timeout: float
    ) -> None:
        super().__init__(source, target)
        self.model, self.concurrency, self.timeout = model, concurrency, timeout
        self._key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):  # The client's error would quote it.
            raise UserError(f"{API_KEY_VARIABLE} contains a character that is not printable ASCII.")
        # The client requires a key, which a local server ignores.
        client = openai.OpenAI(base_url=base_url, api_key=self._key or "none", timeout=timeout, max_retries=0)
        self._completions = client.chat.completions
        # Without the path, which may hold a gateway's token.
        self.online_service = client.base_url.netloc.decode()
        self._sampling_options: dict[str, Any] = {"temperature": 0}
        self._check_lock = threading.Lock()

    @property
    def name(self) -> str:
        return f"openai {self.model}"

    def translate(self, sentences: Sequence[str]) -> list[str | None]:
        (translations,) = self.translate_passages([Passage(list(sentences), [])])
        return [translations.get(sentence, {"text": sentence}).get("text") for sentence in sentences]

    def translate_passages(self, passages: Sequence[Passage]) -> Sequence[Mapping[str, Translation]]:
        chunks = [split_into_chunks(filter(needs_translation, passage.context)) for passage in passages]
        context_requests = [
            [
                Request(chunk, passage=" ".join(previous[-PRECEDING_SENTENCE_COUNT:]))
                for previous, chunk in zip([(), *passage_chunks], passage_chunks, strict=False)
            ]
            for passage_chunks in chunks
        ]
        question_groups = [
            [
                (chunk, lines)
                for chunk, questions in group_questions_by_chunk(passage.questions, passage_chunks).items()
                for lines in split_into_chunks(filter(needs_translation, questions))
            ]
            for passage, passage_chunks in zip(passages, chunks, strict=True)
        ]
        # A chunk is sent with its translation, which is about as long.
        texts = (text for groups in question_groups for chunk, lines in groups for text in 2 * chunk + lines)
        notice = f", then about {sum(map(len, texts)):,} more for the questions"
        contexts = self._translate_with_line_retries(context_requests, "passages", notice)

        question_requests = [
            [
                Request(
                    lines, True, " ".join(chunk), " ".join(context[line].get("text", "") for line in chunk)
                )
                for chunk, lines in groups
            ]
            for groups, context in zip(question_groups, contexts, strict=True)
        ]
        questions = self._translate_with_line_retries(question_requests, "questions")
        return [context | question for context, question in zip(contexts, questions, strict=True)]

    def _translate_with_line_retries(
        self, groups: Sequence[Sequence[Request]], kind: str, notice: str = ""
    ) -> list[dict[str, Translation]]:
        """For each group of requests, its lines' translations. A line that fails is sent again alone."""
        results = self._run_requests([request for group in groups for request in group], kind, notice)
        retries = {
            (request, line): request._replace(lines=(line,), passage=_get_retry_passage(request))
            for request, translations in results.items()
            for line in request.lines
            if "fault" in translations[line]
        }
        retried = self._run_requests(list(retries.values()), f"failed lines of {kind}")
        for (request, _), retry in retries.items():
            results[request] |= retried[retry]
        return [{line: results[r][line] for r in group for line in r.lines} for group in groups]

    def _run_requests(
        self, requests: Sequence[Request], kind: str, notice: str = ""
    ) -> dict[Request, dict[str, Translation]]:
        # The key is the whole prompt, with its instructions and glossary terms.
        keys = {
            request: json.dumps(self._build_messages(request), ensure_ascii=False) for request in requests
        }
        requests_by_key = {key: request for request, key in keys.items()}
        entries = self.open_cache().get_or_compute(
            requests_by_key,
            lambda batch: [self._compute_entry(requests_by_key[key], json.loads(key)) for key in batch],
            batch_size=1,
            concurrency=self.concurrency,
            description=f"Translating {kind} {self.source} → {self.target}",
            notice=f", which will be sent to {self.online_service}{notice}",
            is_reusable=lambda key, entry: "fault" not in entry or self._is_reusable(key, entry),
        )
        return {
            request: dict(zip(request.lines, entries[key].get("lines") or repeat(entries[key]), strict=False))
            for request, key in keys.items()
        }

    def _build_messages(self, request: Request) -> list[dict[str, str]]:
        terms = {
            match.term: match.translation for line in request.lines for match in self.glossary.find(line)
        }
        return build_messages(request, self.source, self.target, terms)

    def _compute_entry(self, request: Request, messages: list[Any]) -> dict[str, Any]:
        """`lines`, with one translation each, or the `fault` of the whole reply."""
        send_request = partial(self._send_request, messages)
        choice = request_with_retries(self.online_service, send_request, self.timeout)
        if choice is None:
            return {"fault": "rejected by the server as too long or by its content filter"}
        reply, finish_reason = choice
        outputs = parse_reply(reply, len(request.lines), finish_reason in ("length", "content_filter"))
        if outputs is None:
            return {"fault": "not numbered like its input"}
        outputs = list(map(strip_added_markup, request.lines, outputs))
        with self._check_lock:  # Otherwise every thread loads the language identifier.
            translations = self.check_translations(request.lines, outputs)
        for line, translation in translations.items():
            if "text" in translation and (
                fault := detect_chat_fault(line, translation["text"], request, self.target)
            ):
                translations[line] = {"fault": fault}
        faults = [translation["fault"] for translation in translations.values() if "fault" in translation]
        # In a reply that mostly failed, the other lines are probably too short for the checks.
        if 2 * len(faults) > len(request.lines):
            return {"fault": faults[0]}
        return {"lines": list(translations.values())}

    def _send_request(self, messages: list[Any]) -> tuple[str, str | None] | None:
        """The reply and its finish reason, or None if the server rejects this text."""
        options, max_tokens = dict(self._sampling_options), len(messages[-1]["content"]) + EXTRA_REPLY_TOKENS
        try:
            choice = self._completions.create(
                model=self.model, messages=messages, max_completion_tokens=max_tokens, **options
            ).choices[0]
            return (choice.message.content or "").strip(), choice.finish_reason
        except openai.APITimeoutError:
            raise TransientError(f"no response within {self.timeout:g} s") from None
        except openai.APIConnectionError:
            raise TransientError("no connection") from None
        except openai.APIStatusError as error:
            if error.param in options:  # Reasoning models accept no temperature.
                self._sampling_options = {}
                return self._send_request(messages)
            if error.status_code == 413 or (
                error.status_code == 400 and _TEXT_REJECTION.search(f"{error.code} {error.message}".lower())
            ):
                return None
            raise self._convert_status_error(error) from None
        except (openai.APIError, ValueError, LookupError, AttributeError, TypeError):
            raise TransientError("the response was not a chat completion") from None

    def _convert_status_error(self, error: openai.APIStatusError) -> Exception:
        status = error.status_code
        if status >= 500 or (status in (408, 409, 429) and error.code != "insufficient_quota"):
            retry_after = error.response.headers.get("retry-after", "")
            return TransientError(f"busy (HTTP {status})", int(retry_after) if retry_after.isdecimal() else 0)
        if status == 401:  # The server's message may quote any part of the key.
            return UserError(f"{self.online_service} rejected the API key. Set {API_KEY_VARIABLE}.")
        cause = error.message.replace(self._key, "[key]") if self._key else error.message
        advice = " Check --translation_model, and that --translation_base_url ends in /v1." * (status == 404)
        return UserError(f"{self.online_service} rejected the request: {cause[:500].rstrip('.')}.{advice}")


def _get_retry_passage(request: Request) -> str:
    """A sentence that is retried alone still has the rest of its chunk in view."""
    return request.passage if request.are_questions else " ".join([request.passage, *request.lines]).strip()
