"""The built-in data sets: their files, checksums and downloads, and `tea-qa download`."""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import pooch
from filelock import FileLock

from tea_qa.corpus.formats import Source
from tea_qa.corpus.languages import parse_tydiqa_language
from tea_qa.corpus.reading import Corpus, read_corpus
from tea_qa.errors import UserError
from tea_qa.storage import get_default_data_directory, write_atomically, write_json

TIMEOUT_SECONDS = 30
SAMPLE_DIRECTORY = Path(__file__).parent / "sample"
# The URL and sha256 of each published file.
OFFICIAL_MANIFEST = Path(__file__).parent / "manifest.json"
# The translations of every built-in set were made from this language.
BUILTIN_SOURCE_LANGUAGE = "en"
TYDIQA_LANGUAGES = ("ar", "bn", "en", "fi", "id", "ko", "ru", "sw", "te")
XTREME_LANGUAGES = tuple(code for code in TYDIQA_LANGUAGES if code != BUILTIN_SOURCE_LANGUAGE)
XQUAD_LANGUAGES = ("ar", "de", "en", "hi", "ru", "tr", "zh")

# Paths relative to the data directory. TyDiQA is published with all languages in one file per split.
TYDIQA_PATH = "tydiqa/tydiqa-goldp-v1.1-{}.json"
TYDIQA_LANGUAGE_PATH = "tydiqa/{split}/tydiqa.goldp.{language}.{split}.json"
XTREME_PATH = "tydiqa/translate-train/tydiqa.translate.train.en-{}.json"
XQUAD_PATH = "xquad/xquad.{}.json"
SQUAD_PATH = "squad/{}-v1.1.json"
SQUAD_MERGED_PATH = "squad/squad1.en.json"


class RemoteFile(NamedTuple):
    url: str
    sha256: str


@dataclass
class CorpusFile:
    """A corpus that is downloaded and read on first access."""

    source: Source
    default_language: str = "en"
    is_original: bool = True
    download: Callable[[], object] | None = None
    column_mapping: list[str] | None = None

    @cached_property
    def corpus(self) -> Corpus:
        if self.download:
            self.download()
        return read_corpus(
            self.source,
            default_language=self.default_language,
            is_original=self.is_original,
            column_mapping=self.column_mapping,
        )

    @cached_property
    def languages(self) -> list[str]:
        """The most common first. Only a file named without `LANG=` has to be read for this."""
        if self.source.language:
            return [self.source.language]
        counts = Counter(example.language for example in self.corpus.examples)
        return [language for language, _ in counts.most_common()]

    def overlaps(self, other: "CorpusFile") -> bool:
        """`ko=FILE` and `sw=FILE` are disjoint parts of a multilingual file."""
        locations = {f.source.path.resolve() if f.source.path else f.source.name for f in (self, other)}
        return len(locations) == 1 and not set(self.languages).isdisjoint(other.languages)


@dataclass(frozen=True)
class BuiltinDataset:
    """Files by language."""

    test: dict[str, CorpusFile] = field(default_factory=dict)
    originals: dict[str, CorpusFile] = field(default_factory=dict)
    translations: dict[str, CorpusFile] = field(default_factory=dict)
    backtranslations: CorpusFile | None = None
    pretraining: dict[str, CorpusFile] = field(default_factory=dict)


def get_builtin_datasets(data_dir: Path) -> dict[str, BuiltinDataset]:
    def make_remote_file(path: str, language: str, is_original: bool = True) -> CorpusFile:
        name = path.format(language)
        download = partial(fetch_file, name, data_dir)
        return CorpusFile(Source(name, data_dir / name, language), language, is_original, download)

    def make_tydiqa_file(split: str, language: str) -> CorpusFile:
        name = TYDIQA_LANGUAGE_PATH.format(split=split, language=language)
        download = partial(fetch_tydiqa_split, split, data_dir, [language])
        return CorpusFile(Source(name, data_dir / name, language), download=download)

    def make_sample_file(name: str, language: str, is_original: bool = True) -> CorpusFile:
        name = name.format(language)
        return CorpusFile(Source(name, SAMPLE_DIRECTORY / name, language), language, is_original)

    squad = Source(SQUAD_MERGED_PATH, data_dir / SQUAD_MERGED_PATH, "en")
    return {
        "squad": BuiltinDataset(
            pretraining={"en": CorpusFile(squad, download=partial(fetch_squad, data_dir))}
        ),
        "tydiqa": BuiltinDataset(
            test={code: make_tydiqa_file("dev", code) for code in TYDIQA_LANGUAGES},
            originals={code: make_tydiqa_file("train", code) for code in TYDIQA_LANGUAGES},
            translations={
                code: make_remote_file(XTREME_PATH, code, is_original=False) for code in XTREME_LANGUAGES
            },
        ),
        "sample": BuiltinDataset(
            test={code: make_sample_file("sample.test.{}.json", code) for code in ("en", "ru", "zh")},
            originals={"en": make_sample_file("sample.train.en.json", "en")},
            translations={
                code: make_sample_file("sample.train.{}.json", code, is_original=False)
                for code in ("ru", "zh")
            },
            backtranslations=make_sample_file("sample.pairs.en.jsonl", "en", is_original=False),
        ),
        "xquad": BuiltinDataset(
            test={code: make_remote_file(XQUAD_PATH, code) for code in XQUAD_LANGUAGES},
            # Its English questions are SQuAD's.
            pretraining={
                code: make_remote_file(XQUAD_PATH, code, is_original=False)
                for code in XQUAD_LANGUAGES
                if code != BUILTIN_SOURCE_LANGUAGE
            },
        ),
    }


def fetch_file(name: str, data_dir: Path) -> Path:
    """Return the verified file `name` of the manifest. An existing file causes no write."""
    remote, path = _get_remote_file(name), data_dir / name
    if not path.exists():
        try:
            _download_file(remote, path)
        except OSError as error:  # Includes the exceptions of requests.
            raise UserError(
                f"Could not download {remote.url}: {error}\n"
                f"Try again, or get that file another way and put it at {path} (sha256 {remote.sha256})."
            ) from error
    # Never overwritten: the user may have edited it.
    if pooch.file_hash(str(path)) != remote.sha256:
        raise UserError(
            f"{path} is not the published file: its sha256 is not {remote.sha256}. "
            f"Delete it to download it again, or replace it with {remote.url}."
        )
    return path


def _get_remote_file(name: str) -> RemoteFile:
    """`TEA_QA_MANIFEST` replaces the whole official manifest, so that only the mirror is contacted."""
    manifest = os.environ.get("TEA_QA_MANIFEST") or OFFICIAL_MANIFEST
    try:
        return RemoteFile(**json.loads(Path(manifest).read_bytes())[name])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"TEA_QA_MANIFEST must name a JSON file that contains "
            f'{{"{name}": {{"url": …, "sha256": …}}}}, and {manifest} is not one ({error!r}).'
        ) from error


def _download_file(remote: RemoteFile, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():  # Another process downloaded it while this one waited for the lock.
            return
        print(f"Downloading {remote.url}", file=sys.stderr)
        download = pooch.HTTPDownloader(progressbar=True, chunk_size=2**16, timeout=TIMEOUT_SECONDS)
        with write_atomically(path) as temporary_path:
            download(remote.url, str(temporary_path), None)
            if pooch.file_hash(str(temporary_path)) != remote.sha256:
                raise OSError("the server sent a file with another checksum")


def fetch_squad(data_dir: Path) -> None:
    """Merge SQuAD 1.1's two published files."""
    if not (data_dir / SQUAD_MERGED_PATH).exists():
        paths = [fetch_file(SQUAD_PATH.format(split), data_dir) for split in ("dev", "train")]
        articles = [article for path in paths for article in json.loads(path.read_bytes())["data"]]
        write_json(data_dir / SQUAD_MERGED_PATH, {"data": articles})


def fetch_tydiqa_split(split: str, data_dir: Path, languages: Iterable[str] = TYDIQA_LANGUAGES) -> None:
    """If the file of one of `languages` is missing, extract every missing one from the published file."""
    paths = {
        code: data_dir / TYDIQA_LANGUAGE_PATH.format(split=split, language=code) for code in TYDIQA_LANGUAGES
    }
    if all(paths[language].exists() for language in languages):
        return
    articles = json.loads(fetch_file(TYDIQA_PATH.format(split), data_dir).read_bytes())["data"]
    for language, path in paths.items():
        if not path.exists():
            write_json(path, {"data": _filter_articles(articles, language)})


def _filter_articles(articles: list[dict[str, Any]], language: str) -> list[dict[str, Any]]:
    """Works on the raw JSON, so that text and offsets stay as published."""
    kept = []
    for article in articles:
        paragraphs = [
            {**paragraph, "qas": questions}
            for paragraph in article["paragraphs"]
            if (questions := [qa for qa in paragraph["qas"] if parse_tydiqa_language(qa["id"]) == language])
        ]
        if paragraphs:
            kept.append({**article, "paragraphs": paragraphs})
    return kept


def run_download(argv: list[str]) -> None:
    """Get TyDiQA-GoldP, XTREME's translations of it, XQuAD and SQuAD (about 170 MB). Existing files stay."""
    parser = argparse.ArgumentParser(prog="tea-qa download", description=run_download.__doc__)
    parser.add_argument(
        "--data_dir",
        type=Path,
        default=get_default_data_directory(),
        help="the destination (default: $TEA_QA_DATA, else the user's cache; here %(default)s)",
    )
    data_dir = parser.parse_args(argv).data_dir.expanduser()

    names = [*map(XTREME_PATH.format, XTREME_LANGUAGES), *map(XQUAD_PATH.format, XQUAD_LANGUAGES)]
    downloads: list[Callable[[Path], object]] = [
        *(partial(fetch_tydiqa_split, split) for split in ("train", "dev")),
        *(partial(fetch_file, name) for name in names),
        fetch_squad,
    ]
    failures = []
    for download in downloads:
        try:
            download(data_dir)
        except UserError as error:  # Continue, so that one run lists every file to download manually.
            failures.append(str(error))
    if failures:
        raise UserError("\n\n".join(failures))
    print(f"TyDiQA-GoldP, its translations, XQuAD and SQuAD are in {data_dir}")
