"""Translators outside this process: the `apertium` program and Google's two services."""

import os
import subprocess
from collections.abc import Callable, Sequence
from functools import partial

import requests
from deep_translator import GoogleTranslator, exceptions
from deep_translator.constants import GOOGLE_LANGUAGES_TO_CODES

from data_prep.translation.retries import TransientError, request_with_retries
from data_prep.translation.sentences import is_error_page
from data_prep.translation.translator import Translator, match_language_code, require_language_code
from tea_qa.errors import UserError

APERTIUM_TIMEOUT_SECONDS = 300
REQUEST_TIMEOUT_SECONDS = 30.0
API_KEY_VARIABLE = "GOOGLE_CLOUD_API_KEY"


class ApertiumTranslator(Translator):
    """Rule-based: rough, but fast enough for whole corpora on a CPU."""

    # Starting the pipeline costs as much as translating a few hundred sentences.
    batch_size = 2000
    is_deterministic = True

    def __init__(self, source: str, target: str) -> None:
        super().__init__(source, target)
        installed = [mode for mode in _run_apertium(["-l"]).split() if mode.count("-") == 1]
        # The shortest name is the plain variant: spa-eng, not spa-eng_US.
        for mode in sorted(installed, key=len):
            source_code, target_code = mode.split("-")
            if match_language_code(source, [source_code]) and match_language_code(target, [target_code]):
                self.mode = mode
                return
        raise UserError(
            f"Apertium has no pair for {source} to {target}; installed: {', '.join(installed) or 'none'}. "
            "`apt search apertium-` lists the others."
        )

    @property
    def name(self) -> str:
        return f"apertium {self.mode}"

    def translate(self, sentences: Sequence[str]) -> list[str | None]:
        # Apertium ends a sentence at a blank line, so no word moves across one.
        outputs = _run_apertium(["-u", self.mode], "\n\n".join(sentences)).split("\n\n")
        if len(outputs) == len(sentences):
            return list(outputs)
        if len(sentences) == 1:
            return [None]
        # One sentence broke the pipeline. Bisection finds it and saves the others.
        half = len(sentences) // 2
        return self.translate(sentences[:half]) + self.translate(sentences[half:])


def _run_apertium(options: list[str], text: str = "") -> str:
    try:
        return subprocess.check_output(
            ["apertium", *options],
            input=text,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            timeout=APERTIUM_TIMEOUT_SECONDS,
        )
    except FileNotFoundError:
        raise UserError(
            "Apertium is not installed. On Debian: apt install apertium apertium-eng-spa"
        ) from None
    except subprocess.SubprocessError as error:
        raise UserError(f"Apertium failed: {error} {getattr(error, 'stderr', None) or ''}".strip()) from error


class GoogleWebTranslator(Translator):
    """Google Translate's free web page, through deep-translator."""

    # The page takes one text per request, and blocks clients that send many at once.
    batch_size = 1
    online_service: str = "Google Translate"
    name = "google"

    def __init__(self, source: str, target: str) -> None:
        super().__init__(source, target)
        codes = GOOGLE_LANGUAGES_TO_CODES.values()
        self.codes = [require_language_code(code, codes, self.online_service) for code in (source, target)]

    def translate(self, sentences: Sequence[str]) -> list[str]:
        calls = (partial(self._send_request, sentence) for sentence in sentences)
        return [request_with_retries(self.online_service, call, REQUEST_TIMEOUT_SECONDS) for call in calls]

    def _send_request(self, sentence: str) -> str:
        try:
            # A client stores its text in a field, so it cannot be shared with a request that timed out.
            translation = GoogleTranslator(*self.codes).translate(sentence) or ""
        except exceptions.TooManyRequests:
            raise TransientError("too many requests") from None
        except (exceptions.RequestError, exceptions.TranslationNotFound):
            raise TransientError("the response held no translation") from None
        except requests.RequestException as error:
            raise TransientError(f"no connection ({type(error).__name__})") from None
        if is_error_page(sentence, translation, self.target):
            raise TransientError("the response was an error page")
        return translation


class GoogleCloudTranslator(Translator):
    """Google Cloud Translation (v2), which the paper used. Its client is an optional dependency."""

    # 32 sentences of 500 characters, at 6 bytes each in JSON, are within the 100 KB of a request.
    batch_size = 32
    online_service: str = "Google Cloud Translation"
    name = "google-cloud v2"

    def __init__(self, source: str, target: str) -> None:
        super().__init__(source, target)
        try:
            from google.auth import api_key
            from google.auth.exceptions import GoogleAuthError
            from google.cloud import translate_v2
        except ImportError:
            raise UserError("--translator google-cloud needs: pip install 'tea-qa[google-cloud]'") from None
        self._key = os.environ.get(API_KEY_VARIABLE, "").strip()
        try:
            credentials = api_key.Credentials(self._key) if self._key else None
            self._client = translate_v2.Client(credentials=credentials)
        except GoogleAuthError:
            raise UserError(
                f"found no usable Google Cloud credentials. Set {API_KEY_VARIABLE} or "
                "GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`."
            ) from None
        codes = self._request_values(self._client.get_languages, "language")
        self.codes = [require_language_code(code, codes, self.online_service) for code in (source, target)]

    def translate(self, sentences: Sequence[str]) -> list[str]:
        source, target = self.codes
        # The default format is HTML, which escapes quotes and moves what looks like a tag.
        call = partial(self._client.translate, list(sentences), target, "text", source)
        return self._request_values(call, "translatedText")

    def _request_values(self, call: Callable[[], Sequence[dict[str, str]]], field: str) -> list[str]:
        send_request = partial(self._send_request, call, field)
        return request_with_retries(self.online_service, send_request, REQUEST_TIMEOUT_SECONDS)

    def _send_request(self, call: Callable[[], Sequence[dict[str, str]]], field: str) -> list[str]:
        """No error is chained or quoted whole: the service repeats the API key in some of them."""
        from google.api_core.exceptions import GoogleAPICallError
        from google.auth.exceptions import GoogleAuthError, TransportError

        try:
            values = [item[field].strip() for item in call()]
        except (TransportError, requests.ConnectionError, requests.Timeout) as error:
            raise TransientError(f"no connection ({type(error).__name__})") from None
        except (GoogleAPICallError, GoogleAuthError) as error:
            status = int(error.code or 500) if isinstance(error, GoogleAPICallError) else 401
            cause = str(error).replace(self._key, "[key]") if self._key else str(error)
            # Exceeding the per-minute quota is a 403, like a rejected key.
            if status >= 500 or status == 429 or (status == 403 and "rate limit" in cause.lower()):
                raise TransientError(f"busy or over quota (HTTP {status})") from None
            raise UserError(f"{self.online_service} rejected the request: {cause}") from None
        except (requests.RequestException, ValueError, LookupError, AttributeError, TypeError):
            values = []
        if not values:
            raise TransientError("the response was not the expected JSON")
        return values
