# Tests a run on questions that are neither trained on nor reported as results. Choose settings by these.
eval_files:
  - ko=tydiqa/train/tydiqa.goldp.ko.train.json
  - sw=tydiqa/train/tydiqa.goldp.sw.train.json
  - ar=mlqa/dev-context-ar-question-ar.json
  - de=mlqa/dev-context-de-question-de.json
  - es=mlqa/dev-context-es-question-es.json
