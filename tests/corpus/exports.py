"""The same model-written questions in the layouts of annotation tools and published data sets."""

import csv
import gzip
import io
import json
from typing import NamedTuple

import pyarrow
import pyarrow.parquet


class Item(NamedTuple):
    id: str
    question: str
    context: str
    text: str
    start: int

    @property
    def end(self):
        return self.start + len(self.text)

    @property
    def row(self):
        return {"question": self.question, "context": self.context}

    @property
    def offsets(self):
        return {"start": self.start, "end": self.end}

    @property
    def squad_answers(self):
        return [{"text": self.text, "answer_start": self.start}]


HARBOUR = "Lomvik has a school. The night boat stops at Lomvik before it turns north."
TOWER = "The water tower was built in 1926. Its roof is of green copper."
ITEMS = [
    Item("1", "Where does the night boat stop?", HARBOUR, "Lomvik", HARBOUR.rindex("Lomvik")),
    Item("2", "When was the tower built?", TOWER, "1926", TOWER.index("1926")),
    Item("3", "What is the roof made of?", TOWER, "green copper", TOWER.index("green")),
]
# Nobody has labelled the first. The second has a label that was skipped, discarded or rejected.
UNLABELLED = Item("4", "Which way does the boat turn?", HARBOUR, "north", HARBOUR.index("north"))
REJECTED = Item("5", "What does Lomvik have?", HARBOUR, "boat", HARBOUR.index("boat"))
PASSAGES = {HARBOUR: ITEMS[:1], TOWER: ITEMS[1:]}


class Export(NamedTuple):
    """`content` is bytes, text or a JSON value. The unlabelled questions follow those of ITEMS."""

    content: object
    unlabelled_count: int = 0
    column_mapping: tuple[str, ...] = ()


def to_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def to_table(rows, serialize=json.dumps):
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in rows for name in row}))
    writer.writeheader()
    for row in rows:
        writer.writerow({k: serialize(v) if isinstance(v, list | dict) else v for k, v in row.items()})
    return text.getvalue()


def to_parquet(rows):
    stream = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream)
    return stream.getvalue()


def create_label_studio_region(item, tag="Answer"):
    return item.offsets | {"text": item.text, "labels": [tag]}


def create_label_studio_annotation(item, **attributes):
    results = [
        {"from_name": "answer", "type": "labels", "value": create_label_studio_region(item)},
        {"from_name": "answer", "type": "labels", "value": create_label_studio_region(REJECTED, "Evidence")},
        {"from_name": "comment", "type": "textarea", "value": {"text": ["The roof"]}},
        {"from_name": "difficulty", "type": "choices", "value": {"choices": ["Easy"]}},
        {"from_id": "a", "to_id": "b", "type": "relation"},
    ]
    return {"id": 9, "completed_by": 2, "was_cancelled": False, "result": results} | attributes


def create_label_studio_tasks(rejection, **imported):
    annotations = {item: [create_label_studio_annotation(item)] for item in ITEMS}
    annotations[ITEMS[0]].insert(0, create_label_studio_annotation(REJECTED, **rejection))
    annotations |= {UNLABELLED: [], REJECTED: [create_label_studio_annotation(REJECTED, **rejection)]}
    return [
        {
            "id": int(item.id),
            "annotations": own,
            "drafts": [create_label_studio_annotation(UNLABELLED)],
            "predictions": [create_label_studio_annotation(UNLABELLED, model_version="1")],
            "data": {"text": item.context, "question": item.question} | imported,
            "meta": {},
        }
        for item, own in annotations.items()
    ]


def create_label_studio_rows(name, **imported):
    """JSON-MIN and CSV have a row for each annotation, and no answer where there is none."""
    return [
        {"text": item.context, "question": item.question, "id": int(item.id), "annotator": 2}
        | ({} if item is UNLABELLED else {name: [create_label_studio_region(item)]})
        | {"was_cancelled": item is REJECTED}
        | imported
        for item in (*ITEMS, UNLABELLED, REJECTED)
    ]


def get_argilla_responses(item, value):
    status = "discarded" if item is REJECTED else "submitted"
    return [] if item is UNLABELLED else [{"user_id": "u", "value": value, "status": status}]


def transpose(objects, keys):
    return {key: [item[key] for item in objects] for key in keys}


def create_argilla_1_rows(name, get_value, convert=list):
    return [
        item.row
        | {name: convert(get_argilla_responses(item, get_value(item))), "external_id": item.id}
        | {f"{name}-suggestion": get_value(UNLABELLED), "metadata": "{}"}
        for item in (*ITEMS, UNLABELLED, REJECTED)
    ]


def get_argilla_spans(item):
    return [{"label": "answer"} | item.offsets]


def create_argilla_2_rows(name):
    """The first record awaits another annotator, and also has a draft."""
    responses = {item: {"submitted": get_argilla_spans(item)} for item in ITEMS}
    responses[ITEMS[0]] |= {"draft": get_argilla_spans(REJECTED)}
    responses |= {UNLABELLED: {}, REJECTED: {"discarded": get_argilla_spans(REJECTED)}}
    return [
        {"id": item.id, "status": "completed" if item in ITEMS[1:] else "pending"}
        | item.row
        | {f"{name}.responses": list(own.values()) or None, f"{name}.responses.status": list(own) or None}
        | {f"{name}.suggestion": get_argilla_spans(UNLABELLED), "answer_quality.responses": [5]}
        for item, own in responses.items()
    ]


def create_argilla_2_records():
    """As `records.to_json` writes them. Only the record has a status."""
    return [
        {
            "id": item.id,
            "fields": item.row,
            "metadata": {"topic": "towns"},
            "suggestions": {"span": {"value": get_argilla_spans(UNLABELLED), "score": None}},
            "responses": {"span": [{"value": get_argilla_spans(item), "user_id": "u"}]}
            if item is not UNLABELLED
            else {},
            "status": "completed" if item in ITEMS else "pending",
        }
        for item in (*ITEMS, UNLABELLED, REJECTED)
    ]


def create_paragraphs(create_question, name="qas"):
    return [{"context": context, name: list(map(create_question, own))} for context, own in PASSAGES.items()]


def create_squad_question(item):
    return {"id": item.id, "question": item.question, "answers": item.squad_answers}


def create_mrqa_question(item):
    detected = {"text": item.text, "char_spans": [[item.start, item.end - 1]], "token_spans": [[1, 1]]}
    return {"qid": item.id, "question": item.question, "answers": [item.text], "detected_answers": [detected]}


def create_mrqa_hub_row(item):
    spans = [{"start": [item.start], "end": [item.end - 1]}]
    detected = {"text": [item.text], "char_spans": spans}
    return create_mrqa_question(item) | {"context": item.context, "detected_answers": detected}


def create_haystack_answer(item):
    answer = {"answer_id": 7, "document_id": 8, "question_id": item.id, "answer_category": None}
    if item is UNLABELLED:
        return answer
    return answer | {"text": item.text, "answer_start": item.start, "answer_end": item.end}


def create_haystack_paragraph(item):
    answers = [] if item is UNLABELLED else [create_haystack_answer(item)]
    question = create_squad_question(item) | {"answers": answers, "is_impossible": False}
    return {"qas": [question], "context": item.context, "document_id": 8}


def create_doccano_rows(name, create_span):
    return [
        {"id": item.id, "text": item.context, "question": item.question, "Comments": []}
        | {name: [] if item is UNLABELLED else [create_span(item)]}
        for item in (*ITEMS, UNLABELLED)
    ]


def create_prodigy_row(item):
    decision = {UNLABELLED: "ignore", REJECTED: "reject"}.get(item, "accept")
    spans = {} if item is UNLABELLED else {"spans": [item.offsets | {"label": "ANSWER", "token_start": 1}]}
    return {"text": item.context, "question": item.question, "answer": decision} | spans


def create_rows(get_columns):
    return [item.row | get_columns(item) for item in ITEMS]


QUESTION_LISTS = [
    {
        "context": context,
        "questions": [item.question for item in own],
        "answers": {"texts": [item.text for item in own], "answers_starts": [item.start for item in own]},
    }
    for context, own in PASSAGES.items()
]
MRQA_LINES = [{"header": {"dataset": "Towns", "split": "dev"}}, *create_paragraphs(create_mrqa_question)]
SQUAD_PARAGRAPHS = create_paragraphs(create_squad_question)
DOCCANO_ROWS = create_doccano_rows("label", lambda item: [item.start, item.end, "ANSWER"])
SUBJQA_ROWS = [
    {"question": i.question, "review": i.context, "spans": i.text, "indices": f"({i.start}, {i.end})"}
    for i in ITEMS
]
EXPORTS = {
    "label-studio.json": Export(create_label_studio_tasks({"was_cancelled": True}), 2),
    "label-studio-reviewed.json": Export(create_label_studio_tasks({"reviews": [{"accepted": False}]}), 2),
    "label-studio-imported.json": Export(create_label_studio_tasks({"skipped": True}, answer="roof"), 2),
    "label-studio-min.json": Export(create_label_studio_rows("answer"), 2),
    "label-studio-min-imported.json": Export(create_label_studio_rows("label", answer="boat"), 2),
    "label-studio.csv": Export(to_table(create_label_studio_rows("answer")), 2),
    "label-studio-renamed.csv": Export(to_table(create_label_studio_rows("highlight")), 2),
    "argilla-1.jsonl": Export(to_lines(create_argilla_1_rows("answer", lambda item: item.text)), 2),
    "argilla-1-spans.jsonl": Export(to_lines(create_argilla_1_rows("selection", get_argilla_spans)), 2),
    "argilla-1-hub.parquet": Export(
        to_parquet(
            create_argilla_1_rows(
                "answer",
                lambda item: transpose(get_argilla_spans(item), ["start", "end", "label"]),
                lambda responses: transpose(responses, ["user_id", "value", "status"]),
            )
        ),
        2,
    ),
    "argilla-2.jsonl": Export(to_lines(create_argilla_2_rows("answer")), 2),
    "argilla-2.csv": Export(
        to_table(create_argilla_2_rows("answer"), repr).replace(".responses", ".Responses"), 2
    ),
    "argilla-2-hub.parquet": Export(to_parquet(create_argilla_2_rows("selection")), 2),
    "argilla-2-nested.json": Export(create_argilla_2_records(), 2),
    "mrqa.jsonl.gz": Export(gzip.compress(to_lines(MRQA_LINES).encode())),
    "mrqa-hub.parquet": Export(to_parquet(list(map(create_mrqa_hub_row, ITEMS)))),
    "haystack.csv": Export(to_table([create_haystack_answer(i) | i.row for i in (*ITEMS, UNLABELLED)]), 1),
    "haystack.json": Export(
        {"data": [{"paragraphs": list(map(create_haystack_paragraph, (*ITEMS, UNLABELLED)))}]}, 1
    ),
    "doccano.jsonl": Export(to_lines(DOCCANO_ROWS), 1, ("context=text", "answers=label")),
    "doccano-unmapped.jsonl": Export(to_lines(DOCCANO_ROWS), 1),
    "doccano-entities.jsonl": Export(
        to_lines(create_doccano_rows("entities", lambda i: {"start_offset": i.start, "end_offset": i.end})),
        1,
        ("answers=entities",),
    ),
    "prodigy.jsonl": Export(to_lines(map(create_prodigy_row, (*ITEMS, UNLABELLED, REJECTED))), 2),
    "chaii.csv": Export(
        to_table(
            create_rows(lambda i: {"answer_text": i.text, "answer_start": i.start, "language": "english"})
        )
    ),
    "subjqa.csv": Export(to_table(SUBJQA_ROWS), 0, ("context=review", "answers=spans")),
    "subjqa-offsets.csv": Export(
        to_table(SUBJQA_ROWS), 0, ("context=review", "answers=spans", "answer_start=indices")
    ),
    "subjqa-only-offsets.csv": Export(to_table(SUBJQA_ROWS), 0, ("passage=review", "answer=indices")),
    "spreadsheet.csv": Export(to_table([*create_rows(lambda i: {"answer": i.text}), UNLABELLED.row]), 1),
    "offset-columns.csv": Export(to_table(create_rows(lambda item: item.offsets))),
    "inclusive-ends.json": Export(create_rows(lambda item: {"answers": [[item.start, item.end - 1]]})),
    "text-and-start.json": Export(create_rows(lambda item: {"answers": [[item.text, item.start]]})),
    "numpy.csv": Export(to_table(create_rows(lambda item: {"answers": f"[[{item.start} {item.end}]]"}))),
    "inner-white-space.json": Export(
        create_rows(lambda item: {"answer": item.text.replace(" ", " \n"), "answer_start": item.start})
    ),
    "nested-fields.json": Export(
        [{"question": {"text": i.question}, "page": {"body": i.context}, "answer": i.text} for i in ITEMS],
        0,
        ("context=page.body",),
    ),
    "paragraphs-object.json": Export(
        {"data": [*({"paragraphs": p} for p in SQUAD_PARAGRAPHS), {"paragraphs": {"context": "", "qas": []}}]}
    ),
    "question-objects.json": Export({"pages": create_paragraphs(create_squad_question, "items")}),
    "question-lists.jsonl": Export(to_lines(QUESTION_LISTS)),
    "question-lists.csv": Export(to_table(QUESTION_LISTS, repr)),
    "question-columns.json": Export(
        transpose(
            create_rows(lambda item: {"answers": item.squad_answers}), ["question", "context", "answers"]
        )
    ),
}
