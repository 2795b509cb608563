"""The page of `evaluate --error_report`, in a real browser. The rows are model-written."""

import json
import random

import pytest
from browser import page  # noqa: F401

from tea_cli import main

CONTEXT = "The old mill by the Teva river closed in 1962. A museum opened in the old mill in 1990."
GOLD = {"text": "old mill", "answer_start": CONTEXT.rindex("old mill")}
ARABIC_CONTEXT = "Teva نهر صغير في الشمال، وقد بُني عليه الجسر الحجري عام 1931 قرب السوق القديم."
MARKUP = '<script>document.title="x"</script><img src=x onerror="document.title=1"> {{ 7 * 7 }} &amp;'


@pytest.fixture
def write_report(tmp_path):
    def write(cases):
        """A case is a row's fields, and its prediction's; None for no prediction."""
        defaults = {
            "language": "en",
            "question": "Where is the museum?",
            "context": CONTEXT,
            "answers": [GOLD],
        }
        rows = [{"id": str(n)} | defaults | fields for n, (fields, _) in enumerate(cases)]
        answers = [{"id": row["id"]} | own for row, (_, own) in zip(rows, cases, strict=True) if own]
        paths = [tmp_path / name for name in ("test.json", "answers.json", "errors.html")]
        paths[0].write_text(json.dumps(rows))
        paths[1].write_text(json.dumps(answers))
        main(
            [
                "evaluate",
                *(f"--{f}={p}" for f, p in zip(("data", "predictions", "error_report"), paths, strict=True)),
            ]
        )
        return paths[2]

    return write


def test_page_classifies_marks_and_filters_the_answers(write_report, page):  # noqa: F811
    arabic = {"language": "ar", "question": "ماذا بُني على النهر؟", "context": ARABIC_CONTEXT}
    cases = {
        "correct": ({}, {"text": "old mill"}),
        "too long": ({}, {"text": "old mill in 1990"}),
        "too short": (arabic | {"answers": ["الجسر الحجري"]}, {"text": "الجسر"}),
        "partial overlap": ({}, {"text": "mill in 1990"}),
        # Its word is in the gold answer too, but its offset is that of the first occurrence.
        "wrong location": ({}, {"text": "mill", "start": CONTEXT.index("mill")}),
        "wrongly abstained": ({}, {"text": ""}),
        "wrongly answered": (
            {"id": MARKUP, "question": MARKUP, "context": MARKUP, "answers": []},
            {"text": MARKUP[:30]},
        ),
        "no prediction": ({}, None),
    }
    path, requests = write_report(list(cases.values())), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())

    def locate(kind, selector):
        return page.locator(f'article[data-kind="{kind}"] {selector}')

    assert page.locator("article header b").all_text_contents() == [
        *("wrongly abstained", "wrongly answered", "no prediction", "partial overlap"),
        *("too long", "wrong location", "too short", "correct"),
    ]
    assert page.locator("tr").last.locator("td").all_text_contents() == ["8", "", "", *"1" * 8]
    marks = locate("partial overlap", "mark").evaluate_all(
        "all => all.map(e => [e.className, e.textContent])"
    )
    assert marks == [["gold", "old "], ["gold predicted", "mill"], ["predicted", " in 1990"]]
    assert locate("partial overlap", ".passage").text_content() == CONTEXT
    assert locate("wrongly answered", "h2").text_content() == MARKUP
    assert locate("wrongly answered", ".passage").text_content() == MARKUP
    assert page.title() == "Errors of predictions" and requests == [path.as_uri()]

    page.select_option("#language", "ar")
    assert page.locator("article:visible").count() == 1 and page.text_content("output") == "1"
    passage_box, mark_box = (locate("too short", s).bounding_box() for s in (".passage", ".predicted"))
    assert mark_box["x"] > passage_box["x"] + passage_box["width"] / 2
    page.select_option("#kind", "too long")
    assert page.locator("article:visible").count() == 0
    page.select_option("#language", "all")
    assert page.locator("article:visible header b").all_text_contents() == ["too long"]


def test_page_of_5000_questions_is_filtered(write_report, page):  # noqa: F811
    cases = [
        ({"question": f"Where is museum {n}?"}, {"text": "mill" if n % 5 else "1962"}) for n in range(5000)
    ]
    page.goto(write_report(cases).as_uri())
    assert page.locator("article").count() == 5000
    page.select_option("#kind", "wrong location")
    assert page.text_content("output") == "1000"


def test_page_does_not_grow_with_the_length_of_documents(write_report):
    words, sizes = CONTEXT.replace("1962", "").replace("1990", "").split(), []
    for word_count in (500, 20_000):
        filler = " ".join(random.Random(0).choices(words, k=word_count))
        row = {"context": f"{filler} in 1962 {filler} in 1990 {filler}", "answers": ["1962"]}
        html = write_report([(row, {"text": "1990"})] * 10 + [(row, {"text": filler})]).read_text()
        assert html.count('<mark class="gold">1962</mark>') == 11
        assert html.count('<mark class="predicted">1990</mark>') == 10
        sizes.append(len(html))
    assert sizes[1] == pytest.approx(sizes[0], rel=0.02)


def test_prediction_that_is_not_in_the_passage_is_classified_by_its_words(write_report):
    html = write_report([({}, {"text": "OLD MILL of Teva", "start": 3})]).read_text()
    assert 'data-kind="too long"' in html and '<mark class="predicted' not in html
