import json
import time
import tracemalloc
import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.projection import compute_scores, join_passages
from benchmarks.projection_weights import fit_conditional_logit
from data_prep import alignment, alignment_windows, projection, span_ranking
from data_prep.projection import Pair, ProjectionArguments, pair_by_id, project_answers
from data_prep.span_ranking import find_candidates, select_span, split_words
from tea_qa.corpus.example import Example, Span
from tea_qa.corpus.reading import read_corpus

EXAMPLE = Example("1", "en", "What did he build?", "He built a house.", (Span("house", 11),))
WEIGHTS = json.loads(projection.WEIGHTS_PATH.read_bytes())
DICTIONARY = {
    **{"wir": "we", "sahen": "saw", "das": "the", "haus": "house", "rot": "red", "alt": "old"},
    **{"und": "and", "auto": "car", "„": '"', "“": '"'},
}


class DictionaryEncoder(alignment.TokenEncoder):
    """Each word is a token with a random vector, which it shares with its translation in DICTIONARY."""

    def __init__(self, model):
        pass

    def _encode_sentences(self, sentences):
        encoded = {}
        for sentence in sentences:
            ranges = split_words(sentence, "en")
            words = [sentence[start:end].lower() for start, end in ranges]
            seeds = [zlib.crc32(DICTIONARY.get(word, word).encode()) for word in words]
            vectors = [np.random.default_rng(seed).normal(size=128) for seed in seeds]
            encoded[sentence] = ranges, np.array(vectors, dtype=np.float16)
        return encoded


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TEA_QA_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def project_pairs(monkeypatch, tiny_checkpoint):
    """Projects with DictionaryEncoder. The checkpoint only names the cache."""
    monkeypatch.setattr(alignment, "TokenEncoder", DictionaryEncoder)
    return lambda pairs: project_answers(pairs, ProjectionArguments(str(tiny_checkpoint)))


def create_pair(source, answer, translation):
    example = replace(EXAMPLE, context=source, answers=(Span(answer, source.rindex(answer)),))
    return Pair(example, replace(example, language="de", context=translation, answers=None))


@pytest.mark.parametrize(
    ("answer", "expected"),
    [("red car", "Auto rot"), ("red", "rot"), ("house (old)", "Haus rot (alt)")],
)
def test_spans_follow_reordering_repeats_and_brackets(project_pairs, answer, expected):
    source = "we saw the red house (old) and the red car"
    translation = "wir das Haus rot (alt) und das Auto rot sahen"
    (pair,) = project_pairs([create_pair(source, answer, translation)])
    assert pair.translated.answers == (Span(expected, translation.rindex(expected)),)


def test_apostrophe_before_the_suffix_of_a_number_is_not_an_unpaired_quote(project_pairs):
    (pair,) = project_pairs([create_pair("we saw the 1990's car", "1990's", "wir sahen das 1990's Auto")])
    assert pair.translated.answers == (Span("1990's", 14),)


def test_answer_missing_from_the_translation_is_dropped_with_its_confidence(project_pairs):
    kept, omitted = project_pairs(
        [
            create_pair("we saw the red house and the car", "car", f"wir sahen das Haus rot und das {word}")
            for word in ("Auto", "so")
        ]
    )
    assert (kept.drop_reason, omitted.drop_reason) == (None, "answer confidence below 0.1")
    assert omitted.confidence < 0.1 < 0.8 < kept.confidence


def test_sentence_ranges_may_omit_sentences(project_pairs):
    source, translation = (
        "We saw the car. It rained. We saw the house.",
        "Wir sahen das Auto. Wir sahen das Haus.",
    )
    ranges = (((0, 15), (0, 19)), ((27, 44), (20, 39)))
    car, rained, house = project_pairs(
        [
            replace(create_pair(source, answer, translation), sentence_ranges=ranges)
            for answer in ("car", "rained", "house")
        ]
    )
    assert (car.translated.answers, house.translated.answers) == ((Span("Auto", 14),), (Span("Haus", 34),))
    assert rained.drop_reason == "no answer to align"


def create_clauses(count):
    """One passage per question. The sentence that holds the answer is the same in all of them."""
    examples = []
    for index in range(count):
        words = [f"Term{index}x{word}" for word in range(12)]
        context = f"{' '.join(words[:6])}. We saw the red house and the old car. {' '.join(words[6:])}."
        examples.append(Example(str(index), "en", "?", context, (Span("old car", context.index("old car")),)))
    return examples


def test_long_document_with_repeated_omitted_and_moved_sections(project_pairs, monkeypatch):
    monkeypatch.setattr(alignment_windows, "BAND_SENTENCES", 200)
    clauses = create_clauses(150)
    gold = join_passages(clauses[:40] + clauses[60:100] + clauses[115:130] + clauses[100:115] + clauses[130:])
    pairs = project_pairs(pair_by_id(join_passages(clauses), gold))
    assert [pair.translated.answers for pair in pairs] == [example.answers for example in gold]


def test_long_document_whose_last_sentence_is_split_in_translation(project_pairs):
    document = join_passages(create_clauses(30))[0].context
    source = document + "We saw the red house and the old barn, and a fox."
    translation = document + "Wir sahen das Haus rot und das alt barn. Und a fox."
    (pair,) = project_pairs([create_pair(source, "fox", translation)])
    assert pair.translated.answers == (Span("fox", translation.index("fox")),)


def test_time_and_memory_are_linear_in_document_length(project_pairs):
    costs = []
    for count in 3, 60, 240:  # The first run imports modules.
        examples = join_passages(create_clauses(count))
        tracemalloc.start()
        started = time.process_time()
        pairs = project_pairs(pair_by_id(examples, examples[::4]))
        costs.append(np.array([time.process_time() - started, tracemalloc.get_traced_memory()[1]]))
        tracemalloc.stop()
        assert not any(pair.drop_reason for pair in pairs)
    # A quadratic cost would grow 16 times.
    assert (costs[2] / costs[1]).max() < 8


def test_other_weights_do_not_reuse_cached_spans(project_pairs, monkeypatch, tmp_path):
    pairs = [create_pair("we saw the car", "car", "wir sahen das Auto")]
    assert project_pairs(pairs)[0].drop_reason is None
    monkeypatch.setattr(projection, "WEIGHTS_PATH", tmp_path / "weights.json")
    projection.WEIGHTS_PATH.write_text(json.dumps(WEIGHTS | {"presence": {"bias": -10}}))
    assert project_pairs(pairs)[0].drop_reason == "answer confidence below 0.1"


@pytest.mark.parametrize(
    ("text", "language", "words"),
    [
        ("😀我们喜欢音乐", "zh", ["😀", "我们", "喜欢", "音乐"]),
        ("ผมชอบดนตรี", "th", ["ผม", "ชอบ", "ดนตรี"]),
        ("हिन्दी भाषा", "hi", ["हिन्दी", "भाषा"]),
        ("\ufeffHaus \u200f rot", "de", ["Haus", "rot"]),
        ("3,000.5 tales.Then", "en", ["3,000.5", "tales", ".", "Then"]),
    ],
)
def test_split_words(text, language, words):
    assert [text[start:end] for start, end in split_words(text, language)] == words


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=120))
def test_top_subarrays_match_an_exhaustive_search(values):
    sums = [sum(values[start:end]) for end in range(len(values) + 1) for start in range(end)]
    starts, ends = span_ranking._find_top_subarrays(np.array(values) + np.sin(range(len(values))) * 1e-6)
    found = [sum(values[start:end]) for start, end in zip(starts, ends, strict=True)]
    assert found == sorted(sums, reverse=True)[: span_ranking.CANDIDATE_COUNT]


@pytest.fixture(scope="module")
def encoder(tiny_checkpoint):
    return alignment.TokenEncoder(str(tiny_checkpoint))


# Any text, with one known word in it, so that both sides have a token to align.
TEXTS = st.builds("{} fox {}".format, st.text(), st.text())


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(TEXTS, TEXTS)
def test_any_text_with_a_word_gives_a_valid_span(encoder, source, translation):
    sentences = encoder.encode_texts([(source, "en"), (translation, "ru")])
    ((_, candidates),) = find_candidates(*sentences, [(0, len(source))], translation, "ru")
    assert candidates.span_features.keys() == WEIGHTS["span"].keys()
    assert candidates.presence_features.keys() == WEIGHTS["presence"].keys()
    start, end, confidence = select_span(candidates, WEIGHTS)
    assert 0 <= start < end <= len(translation)
    assert translation[start:end].strip()
    assert 0 <= confidence <= 1


def test_translation_without_tokens_is_dropped(tiny_checkpoint):
    pair = Pair(EXAMPLE, replace(EXAMPLE, context=" \n", answers=None))
    assert (
        project_answers([pair], ProjectionArguments(str(tiny_checkpoint)))[0].drop_reason
        == "no answer to align"
    )


@pytest.mark.parametrize(
    ("context_length", "answer_length", "reason"),
    [
        (1_000_001, 5, "over 1,000,000 characters to align; split it"),
        (5000, 3001, "answer of over 3,000 characters"),
    ],
)
def test_input_over_a_limit_is_dropped_without_loading_a_model(context_length, answer_length, reason):
    pair = create_pair("a" * context_length, "a" * answer_length, "b")
    assert project_answers([pair], ProjectionArguments("never/loaded"))[0].drop_reason == reason


def test_conditional_logit_recovers_the_weights_of_its_data():
    generator, expected = np.random.default_rng(0), np.array([2, -1, 0])
    choices = []
    for option_count in generator.integers(2, 9, 2000):
        features = generator.normal(size=(3, option_count))
        index = generator.choice(option_count, p=alignment.apply_softmax(expected @ features))
        choices.append((dict(zip("abc", features, strict=True)), index))
    assert list(fit_conditional_logit(choices).values()) == pytest.approx(expected, abs=0.15)


def test_real_encoder_on_xquad(real_data):
    """With the encoder that the other tests download too; the default one scores higher."""
    english = read_corpus(f"{real_data}/xquad/xquad.en.json").examples
    gold = [
        example
        for code in ("zh", "ar")
        for example in read_corpus(f"{code}={real_data}/xquad/xquad.{code}.json").examples[:60]
    ]
    pairs = project_answers(pair_by_id(english, gold), ProjectionArguments("FacebookAI/xlm-roberta-base"))
    overlap, exact, kept, _ = compute_scores(pairs, gold)
    assert overlap > 80 and exact > 60 and kept > 90
